import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, dense_of, entries_of, messy_tensor


@pytest.mark.sweep(2)
def test_parts_match_numpy(draw):
    a, ids = draw(), np.array([[1, 0], [1, -1]], np.int32)

    def run(a, ids):
        box = jsparse.slice(a, [1] * a.ndim, [2] * a.ndim)
        return box, jsparse.split(a, 2, 0), jsparse.gather(a, ids, axis=-1), a[::-2], a[..., -1]

    x = dense_of(a)
    picked = np.take(x, ids, axis=-1) * (ids >= 0)
    expected = x[(slice(1, 3),) * x.ndim], np.array_split(x, 2), picked, x[::-2], x[..., -1]
    assert_close(jax.jit(run)(a, ids), expected)


def test_subscripts_match_numpy(rng):
    rows, mask = np.array([2, 0, 2]), np.array([[True, False], [False, False], [True, True]])
    keys = [
        np.s_[1, -1, 2],
        np.s_[None, 1:, ..., None, 3:0:-2],
        np.s_[5:, :, :99],
        np.s_[:, [1, 1], ::2],
        np.s_[rows, :, rows[:, None]],
        np.s_[:, 1, rows],
        np.s_[1, :, rows],
        np.s_[:, [0], ..., [3]],
        np.s_[mask],
        np.s_[[]],
    ]
    a = messy_tensor(rng, (3, 2, 4), entries=40)
    results = jax.jit(lambda a: [a[key] for key in keys])(a)
    assert_close(results, [dense_of(a)[key] for key in keys])
    assert isinstance(results[0], jax.Array)


def test_sizes_are_exact_outside_jit(rng):
    a = messy_tensor(rng, (4, 5))
    in_row = sum(at[0] == 2 for at, _ in entries_of(a))
    assert [x.capacity for x in (a[2], a[2:3], a[[2, 2]])] == [in_row, in_row, 2 * in_row]


def test_a_prepared_matrix_gathers_along_both_axes(rng):
    def run(a, ids):
        a = jsparse.prepare(a)
        return a[ids], a[:, ids], a.T[ids]

    a, ids = messy_tensor(rng, (4, 5)), np.array([3, 0, 3], np.int32)
    x = dense_of(a)
    assert_close(jax.jit(run)(a, ids), (x[ids], x[:, ids], x.T[ids]))


def test_a_huge_axis_costs_nothing_and_a_traced_bad_id_reads_nothing():
    a = SparseTensor([[2**30, 1]], [5.0], (2**30 + 1, 2**30))
    picked = jax.jit(jsparse.gather)(a, jnp.array([2**30 + 1, 2**30]))
    assert entries_of(picked) == [((1, 1), 5)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a[3], IndexError, "outside axis 0"),
        (lambda a: a[[3]], IndexError, "holds 3"),
        (lambda a: a[0, 0, 0], IndexError, "names 3 axes"),
        (lambda a: a[np.ones(2, bool)], IndexError, "mask has shape"),
        (lambda a: a[0.5], TypeError, "integers"),
        (lambda a: jax.jit(a.__getitem__)(np.ones(3, bool)), ValueError, "traced"),
        (lambda a: jsparse.gather(a, [0, 0], capacity=1), ValueError, "capacity=2"),
        (lambda a: jsparse.slice(a, [0], [1]), ValueError, "every axis"),
        (lambda a: jsparse.split(a, 4, 0), ValueError, "from 1 to 3"),
        (list, TypeError, "not iterable"),
    ],
)
def test_bad_indices(call, error, message):
    with pytest.raises(error, match=message):
        call(jsparse.eye(3))


@pytest.mark.sweep(2)
def test_map_fn_stacks_sparse_and_dense_results(draw):
    a = draw()
    results = jax.jit(lambda a: jsparse.map_fn(lambda row: (abs(row), jsparse.to_dense(row)), a))(a)
    assert_close(results, (abs(dense_of(a)), dense_of(a)))


def test_map_fn_reports_a_row_that_does_not_fit():
    a = SparseTensor([[0, 0], [0, 2], [1, 1]], [1.0, 2.0, 4.0], (2, 3))
    with pytest.raises(ValueError, match="capacity=2"):
        jsparse.map_fn(jsparse.reduce_sum, a, capacity=1)
