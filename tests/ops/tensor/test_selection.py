import jax
import numpy as np
import pytest

import jsparse
from jsparse import IndexedSlices, SparseTensor

from helpers import assert_close, dense_of, entries_of, messy_tensor, stored


def test_dropping_entries_matches_numpy(draw, rng):
    a = draw(dtype=np.int32)
    keep = rng.random(a.capacity) < 0.5
    kept, nonzero = jax.jit(lambda a, k: (jsparse.retain(a, k), jsparse.drop_zeros(a)))(a, keep)
    indices, values = jax.device_get((a.indices, a.values))
    expected = SparseTensor.tree_unflatten(a.shape, (indices[keep], values[keep], None))
    assert entries_of(kept) == entries_of(expected)
    assert sorted(entries_of(nonzero)) == [(at, x) for at, x in np.ndenumerate(dense_of(a)) if x]


@pytest.mark.parametrize("options", [{}, {"entries": 0, "padding": 0}])
def test_fill_empty_rows_sorts_stably_by_row(rng, options):
    a = messy_tensor(rng, (12, 5), **options)
    filled, is_empty = jsparse.fill_empty_rows(a, 9.0)
    np.testing.assert_array_equal(is_empty, ~stored(a).any(axis=1))
    expected = entries_of(a) + [((row, 0), 9) for row in np.flatnonzero(is_empty)]
    assert entries_of(filled) == sorted(expected, key=lambda entry: entry[0][0])
    assert filled.capacity == len(expected)


def test_mask_takes_a_pooled_gradient():
    bags = SparseTensor.from_lists([[0, 2, 2], [1]])

    def loss(table):
        return jsparse.embedding_lookup_sparse(table, bags, bags.astype(np.float32), "sum").sum()

    masked = jax.jit(lambda x: jsparse.mask(jsparse.grad(loss)(x), [1, 7]))(np.ones((3, 1), "f4"))
    assert_close(masked, np.array([[0], [0], [4]]))


def test_setdiff1d_pads_under_jit():
    x, y = np.float32([2, -0.0, np.nan, 5, 2]), np.float32([5, 0, np.nan])
    kept, positions = jax.jit(jsparse.setdiff1d)(x, y)
    np.testing.assert_array_equal(kept, [2, np.nan, 2, 0, 0])
    assert positions.tolist() == [0, 2, 4, -1, -1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: jsparse.retain(a, [True]), ValueError, r"bool\[3\]"),
        (lambda a: jsparse.retain(a, [0, 1, 2]), ValueError, r"bool\[3\]"),
        (lambda a: jsparse.mask(a, [0]), TypeError, "retain"),
        (lambda a: jsparse.fill_empty_rows(a, [1.0]), ValueError, "scalar"),
        (lambda a: jsparse.fill_empty_rows(a, "x"), TypeError, "only strings or only numbers"),
        (lambda a: jsparse.fill_empty_rows(jsparse.eye(2, 0), 1), ValueError, "column 0"),
        (lambda a: jsparse.mask(IndexedSlices([1], [0], (2,)), [1], capacity=0), ValueError, "=1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(jsparse.eye(3))
