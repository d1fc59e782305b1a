import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples" / "colab.ipynb"


@pytest.mark.promotes
def test_cells_run_and_both_steps_learn_alike(capsys):
    plt.switch_backend("agg")
    names = {}
    for cell in json.loads(NOTEBOOK.read_text("utf-8"))["cells"]:
        source = "".join(cell["source"])
        tags = cell["metadata"].get("tags", [])
        if cell["cell_type"] == "code" and "install" not in tags:
            exec(source, names)
        if "parameters" in tags:
            names.update(ROWS=2000, STEPS=40)
    plt.close(names["figure"])

    losses = names["sparse_losses"]
    np.testing.assert_allclose(losses, names["dense_losses"], rtol=1e-3)
    assert losses[-1] < losses[0] / 3
    output = capsys.readouterr().out
    assert "cpu kernels: " in output and "IndexedSlices" in output
