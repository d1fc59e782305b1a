import collections

import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor, sets

from helpers import entries_of


def sets_of(tensor):
    rows = collections.defaultdict(set)
    for at, member in entries_of(tensor):
        rows[at[:-1]].add(member)
    return rows


@pytest.mark.sweep(2)
def test_sets_match_pythons(draw):
    a, b = draw(dtype=np.int32), draw(dtype=np.int32)
    if a.ndim == 1:
        a, b = jsparse.expand_dims(a, 0), jsparse.expand_dims(b, 0)

    def run(a, b):
        return sets.size(a), sets.union(a, b), sets.intersection(a, b), sets.difference(a, b, False)

    sizes, *results = jax.jit(run)(a, b)
    left, right, rows = sets_of(a), sets_of(b), list(np.ndindex(a.shape[:-1]))
    assert sizes.shape == a.shape[:-1]
    assert np.ravel(sizes).tolist() == [len(left[row]) for row in rows]
    for result, op in zip(results, [set.union, set.intersection, set.difference], strict=True):
        members = {row: sorted(op(right[row], left[row])) for row in rows}
        expected = [((*row, k), x) for row in rows for k, x in enumerate(members[row])]
        assert entries_of(result) == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_members_span_their_dtype(x64, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = np.array([[high, 1, low]], dtype), np.array([[high - 1, 1]], dtype)
    result = jax.jit(sets.union)(a, b)
    assert (result.shape, result.dtype) == ((1, 5), dtype)
    assert [x for _, x in entries_of(result)] == [low, 1, high - 1, high]


@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        ([[0.5]], TypeError, "integers or strings"),
        ([["a"]], TypeError, "only strings or only numbers"),
        ([[1], [2]], ValueError, "only their last"),
        ([1], ValueError, "rank 2"),
    ],
)
def test_bad_sets(other, error, message):
    with pytest.raises(error, match=message):
        sets.union(SparseTensor.from_lists([[7, 2]]), other)
