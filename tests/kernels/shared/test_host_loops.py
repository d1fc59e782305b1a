import numpy as np
import pytest

from jsparse.kernels.shared.host_loops import HostLoop

LOOP = HostLoop("fingerprint_packed", np.uint8, np.int64, int, np.uint64)
TEXT, HASHES = np.frombuffer(b"a", np.uint8), np.zeros(1, np.uint64)


def test_it_runs_only_with_the_native_kernels(implementation):
    hashes = HASHES.copy()
    has_run = LOOP(TEXT, np.array([0, 1], np.int64), 1, hashes)
    assert has_run == (implementation == "native")
    assert hashes.tolist() == [12917804110809363939 if has_run else 0]


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("offsets", [np.array([0, 1], np.int32), np.zeros(4, np.int64)[::2]])
def test_an_array_that_it_would_misread_is_refused(offsets, implementation):
    with pytest.raises(TypeError, match="contiguous array of int64"):
        LOOP(TEXT, offsets, 1, HASHES.copy())
