import os

import jax
import numpy as np

import jsparse
from jsparse.tables import load, save

from helpers import assert_close


def test_rows_are_fetched_from_the_disk(tmp_path, rng):
    path, height = tmp_path / "table", 2**18
    save(path, np.broadcast_to(np.arange(height, dtype=np.float32)[:, None], (height, 65)))
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    ids = rng.integers(-9, height + 9, (300, 2), np.int32)
    ids[0] = [-1, 2**31 - 1]
    pooled = jax.jit(jsparse.embedding_lookup_sparse, static_argnames="combiner")
    sums = pooled(load(path, verify=False), ids, combiner="sum")
    assert_close(sums[:, 64], np.where((ids >= 0) & (ids < height), ids, 0).sum(axis=1), 0)
