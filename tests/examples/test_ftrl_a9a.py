import re

import ftrl_a9a
import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

pytestmark = pytest.mark.promotes


def test_learns_the_three_features_that_matter(rng, tmp_path, capsys):
    features = rng.choice([-1, 1], (3000, 20))
    labels = np.sign(features[:, :3].sum(axis=1))
    train, test, plot = (str(tmp_path / name) for name in ("train", "test", "plot.png"))
    dump_svmlight_file(features[:2500], labels[:2500], train, zero_based=False)
    dump_svmlight_file(features[2500:, :-1], labels[2500:], test, zero_based=False)  # Narrower.
    ftrl_a9a.main([train, test, "--plot", plot, "--l1=300"])
    accuracy, zeros = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > 99 and zeros == 85
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_other_labels_end_with_a_message(tmp_path):
    (tmp_path / "a").write_text("1 1:1\n2 1:1\n3 1:1\n")
    with pytest.raises(SystemExit, match="two labels"):
        ftrl_a9a.main([str(tmp_path / "a")] * 2)
