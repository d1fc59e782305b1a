"""A sweep repeats one check over many cases. `make test` runs a sample, and `make slow` the rest.

Plain `pytest` runs them all, so that a test of one file or of another build misses none.
"""

import collections

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--sample-sweeps",
        action="store_true",
        help="mark as slow all but every n-th case of each test that is marked sweep(n)",
    )


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample_sweeps"):
        return
    seen = collections.Counter()
    # From the end, so that of two versions of a kernel the native one is in the sample.
    for item in reversed(items):
        if (sweep := item.get_closest_marker("sweep")) and not item.get_closest_marker("slow"):
            if seen[item.function] % sweep.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1
