import pytest

TESTS = """
import pytest

@pytest.mark.sweep(3)
@pytest.mark.parametrize("case", [0, 1, 2, 3, 4, pytest.param(5, marks=pytest.mark.slow)])
def test_swept(case): pass

@pytest.mark.parametrize("case", [6, 7])
def test_whole(case): pass
"""


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        (["-m", "not slow"], [0, 1, 2, 3, 4, 6, 7]),
        (["-m", "not slow", "--sample-sweeps"], [1, 4, 6, 7]),
        (["-m", "slow", "--sample-sweeps"], [0, 2, 3, 5]),
    ],
)
def test_each_case_is_either_quick_or_slow(pytester, monkeypatch, options, cases):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers =\n slow\n sweep")
    run = pytester.inline_run(pytester.makepyfile(TESTS), "-p", "sweeps", *options)
    passed, _, _ = run.listoutcomes()
    assert [int(report.nodeid[-2]) for report in passed] == cases
