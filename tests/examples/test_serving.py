import re

import pytest
import serving

pytestmark = [pytest.mark.promotes, pytest.mark.slow]


@pytest.mark.parametrize(("bits", "allowed"), [(8, 0.001), (4, 0.01)])
def test_the_served_model_is_nearly_as_good(bits, allowed, capsys):
    serving.main([f"--bits={bits}"])
    output = capsys.readouterr().out
    figures = re.findall(r"RMSE ([\d.]+) served, ([\d.]+) in float32", output)
    assert len(figures) == 2
    for served, exact in figures:
        assert abs(float(served) - float(exact)) <= allowed
        assert float(exact) <= 0.885
