import re

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("flax.nnx", exc_type=ImportError)

import two_tower

pytestmark = pytest.mark.promotes


def test_learns_what_popularity_cannot(rng, tmp_path, capsys):
    """Each user rates a run of neighbours on a ring of films, which are all equally popular."""
    users, times = np.divmod(np.arange(200 * 12), 12)
    table = pd.DataFrame({"userId": users, "movieId": (2 * users + times) % 400, "rating": 4})
    table.assign(timestamp=times).sample(frac=1, random_state=rng).to_csv(tmp_path / "r.csv")
    two_tower.main(["--ratings", str(tmp_path / "r.csv"), "--epochs", "5"])
    output = capsys.readouterr().out
    recall, baseline = re.search(r"50: ([\d.]+) \(popularity gives ([\d.]+)", output).groups()
    assert float(recall) > 0.9 and float(baseline) < 0.2
    assert output.count("sparse gradient, updated in place") == 2


def test_only_a_users_own_earlier_films_are_known():
    table = pd.DataFrame({"user": list("aabac"), "item": list("vwxyz")})
    examples = two_tower.in_order_of_time(table.assign(timestamp=[3, 1, 0, 2, 0]))
    seen, held_out = two_tower.split_off_last(examples)
    assert seen.films.tolist() == [1, 3, 2, 4] and held_out.films.tolist() == [0]
    assert seen.histories[:, :2].tolist() == [[-1, -1], [1, -1], [-1, -1], [-1, -1]]
    assert held_out.histories[0, :3].tolist() == [3, 1, -1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user,item,rating\n", "no header .* timestamp"),
        ("user,item,rating,time\n1,2,3,May", "line 2"),
    ],
)
def test_a_file_without_times_ends_with_a_message(text, cause, tmp_path):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        two_tower.main(["--ratings", str(tmp_path / "r.csv")])
