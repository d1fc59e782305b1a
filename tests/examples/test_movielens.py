import re

import movielens
import numpy as np
import pandas as pd
import pytest

pytestmark = [pytest.mark.promotes, pytest.mark.slow]


def figures(output):
    return map(
        float, re.search(r"RMSE ([\d.]+) \(guessing the mean gives ([\d.]+)", output).groups()
    )


def test_reaches_its_error_on_real_ratings(capsys):
    movielens.main([])
    output = capsys.readouterr().out
    rmse, _ = figures(output)
    assert rmse <= 0.885
    assert "100,004 ratings" in output and "cpu kernels: " in output
    assert len(output.split("has not rated:\n")[1].splitlines()) == 5


@pytest.mark.parametrize("optimizer", ["sgd", "ftrl", "adam"])
def test_each_optimizer_learns_a_file_on_another_scale(optimizer, rng, tmp_path, capsys):
    users, items = rng.integers(0, 40, (2, 2000))
    ratings = 50 + rng.normal(0, 10, 40)[users] + rng.normal(0, 10, 40)[items]
    table = pd.DataFrame({"user": users, "item": np.char.add("i", items.astype(str))})
    table.assign(rating=ratings).to_csv(tmp_path / "r.csv", index=False)
    movielens.main(["--ratings", str(tmp_path / "r.csv"), "--optimizer", optimizer, "--epochs=200"])
    rmse, baseline = figures(capsys.readouterr().out)
    assert rmse < baseline / 3


def test_a_bad_file_ends_with_a_message(tmp_path):
    with pytest.raises(SystemExit, match=r"missing\.csv.*No such file"):
        movielens.main(["--ratings", str(tmp_path / "missing.csv")])
