import re

import ftrl_a9a
import pytest
from sklearn.datasets import dump_svmlight_file

pytestmark = pytest.mark.promotes


def test_learns_the_two_features_that_matter(rng, tmp_path, capsys):
    features = (rng.random((3000, 20)) < 0.3).astype(int)
    labels = 2 * (features[:, 0] | features[:, 1]) - 1
    train, test, plot = (str(tmp_path / name) for name in ("train", "test", "plot.png"))
    dump_svmlight_file(features[:2500], labels[:2500], train, zero_based=False)
    dump_svmlight_file(features[2500:, :-1], labels[2500:], test, zero_based=False)  # Narrower.
    ftrl_a9a.main([train, test, "--plot", plot, "--l1=100", "--epochs=20"])
    accuracy, zeros = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > 99 and 75 <= zeros <= 90
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_other_labels_end_with_a_message(tmp_path):
    (tmp_path / "a").write_text("1 1:1\n2 1:1\n3 1:1\n")
    with pytest.raises(SystemExit, match="two labels"):
        ftrl_a9a.main([str(tmp_path / "a")] * 2)
