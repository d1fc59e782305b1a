import re

import pytest
import wide_and_deep

pytestmark = [pytest.mark.promotes, pytest.mark.slow]


def test_learns_a_cross_and_resumes_to_the_same_result(rng, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(wide_and_deep, "BUCKETS", 2**12)
    monkeypatch.chdir(tmp_path)
    cells = rng.integers(0, 2, (1000, 40))
    cells[:, 0] = cells[:, 13 + 14] ^ cells[:, 13 + 17]
    (tmp_path / "log").write_text("".join("\t".join(map(str, row)) + "\n" for row in cells))

    def run(*options):
        wide_and_deep.main(["log", *options])
        return capsys.readouterr().out

    whole = run("--epochs=3")
    assert all(float(auc) > 0.95 for auc in re.findall(r"AUC ([\d.]+)", whole))
    assert whole.count("AUC") == 2 and (tmp_path / "wide_and_deep.png").exists()
    run("--epochs=1", "--checkpoints=saved")
    assert run("--epochs=3", "--checkpoints=saved") == "resumed after epoch 1 from saved\n" + whole
