import keyed_clicks
import pytest

pytestmark = [pytest.mark.promotes, pytest.mark.slow]


def test_keys_keep_apart_the_ids_that_buckets_mix(rng, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = rng.integers(0, 2, (3000, 40))
    cells[:, 0] = cells[:, 20]
    (tmp_path / "log").write_text("".join("\t".join(map(str, row)) + "\n" for row in cells))
    keyed_clicks.main(["log", "--heights=52", "--seeds=1"])
    summary, _, *curves, _ = capsys.readouterr().out.splitlines()
    hashed, *keyed = (float(x.split()[-1]) for x in curves)
    assert "52 distinct ids" in summary and (tmp_path / "keyed_clicks.png").exists()
    assert len(keyed) == 2 and max(keyed) < min(hashed, 0.4)
