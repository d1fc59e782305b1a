import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, assert_coalesced, dense_of, messy_tensor, stored


def reduced(op, a, axis, keepdims):
    """The dense answer, and where a sparse one has entries."""
    function, start = {"sum": (np.sum, 0), "max": (np.max, -np.inf), "min": (np.min, np.inf)}[op]
    axis = tuple(axis) if isinstance(axis, list) else axis
    has_entries = stored(a).any(axis, keepdims=keepdims)
    dense = function(dense_of(a), axis, keepdims=keepdims, where=stored(a), initial=start)
    return np.where(has_entries, dense, 0), has_entries


@pytest.mark.sweep(2)
def test_reductions_match_numpy(draw):
    a = draw()
    plans = [
        ("sum", None, False, False),
        ("sum", -1, True, False),
        ("sum", [], False, True),
        ("sum", 0, True, True),
        ("max", list({0, a.ndim - 1}), False, False),
        ("min", -1, False, True),
    ]
    results = jax.jit(lambda a: [getattr(jsparse, f"reduce_{x}")(a, *rest) for x, *rest in plans])(
        a
    )
    for (op, axis, keepdims, is_sparse), result in zip(plans, results, strict=True):
        expected, has_entries = reduced(op, a, axis, keepdims)
        assert_close(result, expected)
        assert isinstance(result, SparseTensor) == is_sparse
        if is_sparse and result.ndim:
            assert_coalesced(result, has_entries)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("shape", "axis"), [((3000, 40), 1), ((9, 700, 8), 1)])
def test_large_sums_keep_entries_that_are_zero(implementation, rng, shape, axis):
    a = messy_tensor(rng, shape, entries=140_001, dtype=np.int32, padding=100)
    indices, values = np.array(a.indices), np.array(a.values, np.float32)
    indices[indices[:, 0] == 1] = -1
    values[indices[:, 0] == 2] = -0.0
    a = SparseTensor(jax.numpy.asarray(indices), values, shape)
    result = jax.jit(lambda a: jsparse.reduce_sum_sparse(a, axis))(a)
    expected, has_entries = reduced("sum", a, axis, False)
    assert_close(result, expected, 0)
    assert_coalesced(result, has_entries)


@pytest.mark.sweep(2)
def test_softmax_matches_numpy(draw):
    a = draw()
    a = jsparse.expand_dims(a, 0) if a.ndim == 1 else a
    exponentials = stored(a) * np.exp(dense_of(a))
    totals = exponentials.sum(axis=-1, keepdims=True)
    assert_close(jsparse.softmax(a), exponentials / np.where(totals == 0, 1, totals))


def test_results_far_larger_than_the_entries_stay_sparse():
    big = 2**31 - 2
    indices = [[big, 5, 1], [0, big, 2], [big, 5, big], [-1, 0, 0]]
    a = SparseTensor(indices, [-3.0, 7.0, -3.0, np.nan], (big + 1,) * 3)
    largest, shares = jax.jit(lambda a: (jsparse.reduce_max_sparse(a, 2), jsparse.softmax(a)))(a)
    assert largest.indices[:2].tolist() == [[0, big], [big, 5]]
    assert (largest.values.tolist(), shares.values.tolist()) == ([7, -3, 0, 0], [0.5, 1, 0.5, 0])


def test_implicit_zeros_take_no_part_and_ties_share():
    a = SparseTensor([[0, 0], [0, 1]], [-3.0, -1.0], (2, 3))

    @jax.jit
    def with_gradient(values):
        largest, pull = jax.vjp(lambda x: jsparse.reduce_max(a.with_values(x), 1), values)
        return largest, *pull(np.ones(2, np.float32))

    assert np.array(with_gradient(a.values)).tolist() == [[-1, 0], [0, 1]]
    assert np.array(with_gradient(np.float32([2, 2]))).tolist() == [[2, 0], [0.5, 0.5]]


@pytest.mark.parametrize(("op", "axes"), [("sum", []), ("max", None)])
def test_the_ops_own_form_reduces_everything_without_axes(rng, op, axes):
    a = messy_tensor(rng, (4, 5))
    result = getattr(jsparse, f"reduce_{op}_sparse")(a, axes)
    assert (result.shape, result.capacity) == ((), 1)
    assert_close(result, reduced(op, a, None, False)[0])


def test_booleans_are_counted_once_a_coordinate():
    a = SparseTensor([[0], [0], [1]], [True, True, True], (2,))
    assert jsparse.reduce_sum(a) == 2


def test_bad_arguments():
    with pytest.raises(ValueError, match="from -2 to 1"):
        jsparse.reduce_sum(jsparse.eye(2), [0, 2])
    with pytest.raises(ValueError, match="rank 2 or more"):
        jsparse.softmax(SparseTensor([[0]], [1.0], (2,)))


def test_only_empty_slices_take_the_fill_value():
    a = SparseTensor([[0, 1], [2, 0]], [0.0, -2.0], (3, 2))
    assert jsparse.reduce_max(a, 1, fill_value=-np.inf).tolist() == [0, -np.inf, -2]
    with pytest.raises(ValueError, match="`fill_value` is for a dense result"):
        jsparse.reduce_min(a, 1, output_is_sparse=True, fill_value=1)
