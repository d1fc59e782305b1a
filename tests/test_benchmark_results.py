from benchmarks.results import RECORD_VARIABLE, Row, medians, print_table, read_runs


def test_runs_are_joined_by_the_median_of_their_own_ratios(tmp_path, monkeypatch):
    """The ratio of the median times would be 2."""
    monkeypatch.setenv(RECORD_VARIABLE, str(tmp_path / "rows"))
    for ours, quick in [(1, 3), (2, 2), (1.5, 6)]:
        seconds = {"jsparse": ours / 1e3, "slow": 1.0, "quick": quick / 1e3}
        print_table("Steps: on a table", [Row("step", seconds, note=f"took {ours}")])
    joined = medians(read_runs(tmp_path / "rows")["Steps"]["step"])
    assert str(joined) == "| step | 1.5 | slow 1000, quick 3 | 3.00x quick | took 1 |"


def test_a_cost_is_our_time_over_the_other():
    row = Row("growth", {"jsparse": 0.012, "a tenth": 0.001}, is_cost=True)
    assert "| 12.00 times the time |" in str(row)
