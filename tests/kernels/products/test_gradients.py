"""Both gradients of a prepared product, and products that are summed in panels."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads

import jsparse

from helpers import assert_close, random_values


def prepared(rng, shape, slots, dtype=np.float32):
    """With a long row, a long column, duplicates, and padding that holds NaN."""
    indices = rng.integers(0, shape, (slots, 2))
    indices[: slots // 4, 0], indices[-slots // 4 :, 1] = 3, 5
    values = (rng.standard_normal(slots) / 8).astype(dtype)
    indices[::17], values[::17] = -1, np.nan
    return jsparse.prepare(jsparse.SparseTensor(indices, values, shape))


def product(a, values, x):
    return a.with_values(values) @ x


@jax.jit
def with_gradients(a, x, cotangent):
    out, pullback = jax.vjp(lambda values, x: product(a, values, x), a.values, x)
    return out, *pullback(cotangent)


def expected_gradients(a, x, cotangent):
    matrix, (rows, cols) = a.to_scipy().astype(np.float64), np.asarray(a.indices).T
    dots = np.einsum("kj,kj->k", cotangent[rows], x[cols], dtype=np.float64)
    return matrix @ x, np.where(rows >= 0, dots, 0), matrix.T @ cotangent


@pytest.mark.parametrize("width", [1, 3, 16, 33, 70, 133])
def test_equal_scipy(width, implementation, rng):
    a = prepared(rng, (37, 53), 6000)
    for matrix in (a, a.T):
        cotangent, x = (random_values(rng, (n, width)) for n in matrix.shape)
        operands = (matrix, x, cotangent)
        assert_close(with_gradients(*operands), expected_gradients(*operands), 1e-4)


def test_double_precision(implementation, x64, rng):
    a = prepared(rng, (37, 53), 6000, np.float64)
    a = jax.tree.map(lambda x: x.astype(np.int32) if x.dtype == np.int64 else x, a)
    operands = (a, *(random_values(rng, (n, 21), np.float64) for n in (53, 37)))
    assert_close(with_gradients(*operands), expected_gradients(*operands), 1e-12)


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_one_pass_only_when_both_are_used(implementation, rng):
    operands = (prepared(rng, (7, 9), 50), jnp.ones((9, 8)), jnp.ones((7, 8)))
    for used, is_fused in {(1, 2): True, (1,): False, (2,): False}.items():
        chosen = jax.jit(lambda *x, used=used: operator.itemgetter(*used)(with_gradients(*x)))
        text = chosen.trace(*operands).lower(lowering_platforms=("cpu",)).as_text()
        assert ("custom_call @jsparse_spmm_gradients" in text) == is_fused


@pytest.mark.sweep(2)
def test_every_transform(implementation, rng):
    a, x = prepared(rng, (7, 9), 50), random_values(rng, (9, 5))
    values, cotangents = jnp.nan_to_num(a.values), random_values(rng, (2, 7, 5))
    check_grads(jax.jit(lambda v, x: jnp.sin(product(a, v, x))), (values, x), order=2)

    _, pullback = jax.vjp(lambda v, x: product(a, v, x), values, x)
    expected = [expected_gradients(a, x, own)[1:] for own in cotangents]
    assert_close(jax.vmap(pullback)(cotangents), tuple(map(np.stack, zip(*expected, strict=True))))
    (tangent,) = jax.linear_transpose(pullback, cotangents[0])((values, jnp.asarray(x)))
    assert_close(tangent, 2 * (a.to_scipy() @ x))


def test_a_table_keeps_its_sparse_gradient(implementation, rng):
    a, x = prepared(rng, (7, 9), 50), random_values(rng, (9, 5))
    gradient = jsparse.grad(lambda v, x: product(a, v, x).sum(), (0, 1))
    of_values, of_x = jax.jit(gradient)(a.values, x)
    assert isinstance(of_x, jsparse.IndexedSlices)
    expected = expected_gradients(a, x, np.ones((7, 5), np.float32))[1:]
    assert_close((of_values, jsparse.to_dense(of_x)), expected)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("width", [144, 130])
def test_operands_beyond_the_cache(width, implementation, rng):
    """They are copied in panels. Results of whole cache lines are also streamed."""
    side = 45_000
    indices = np.vstack([rng.integers(0, side, (9 * side, 2)), np.full((1500, 2), 7)])
    values = random_values(rng, len(indices)) / 8
    a = jsparse.prepare(jsparse.SparseTensor(indices, values, (side, side)))
    x, cotangent = rng.random((2, side, width), np.float32)
    out, of_values, of_x = with_gradients(a, x, cotangent)
    matrix, (rows, cols) = scipy.sparse.csr_array(a.to_scipy()), np.asarray(a.indices)[::50].T
    np.testing.assert_allclose(out, matrix @ x, atol=1e-4)
    np.testing.assert_allclose(of_x, matrix.T @ cotangent, atol=1e-4)
    np.testing.assert_allclose(of_values[::50], (cotangent[rows] * x[cols]).sum(1), rtol=1e-5)


def test_a_false_prepared_matrix_stays_in_bounds(implementation, rng):
    """AddressSanitizer sees what this cannot."""
    a = prepared(rng, (37, 53), 3000)
    for scale in (60, 4000, 2**31 - 1):
        false = jax.tree.map(
            lambda x, scale=scale: rng.integers(-scale, scale, x.shape, np.int32), a._compressed
        )
        false = a._unchecked(a.indices, jnp.ones(a.capacity), a.shape, false)
        results = with_gradients(false, jnp.ones((53, 20)), jnp.ones((37, 20)))
        assert [x.shape for x in jax.block_until_ready(results)] == [(37, 20), (3000,), (53, 20)]
        assert (np.asarray(jsparse.reduce_sum(false, 1)) <= a.capacity).all()


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_sums_of_a_prepared_matrix(dtype, implementation, rng):
    a = prepared(rng, (3000, 40), 70_000, dtype)
    dense, tolerance = a.to_scipy().toarray(), 1e-4 if dtype == np.float32 else 2**-7
    for matrix, expected in ((a, dense), (a.T, dense.T)):
        for axis in (0, 1):
            assert_close(jsparse.reduce_sum(matrix, axis), expected.sum(axis), tolerance)
    few = prepared(rng, (30, 40), 20)
    kept = jsparse.reduce_sum(few, 1, output_is_sparse=True).indices[:, 0]
    np.testing.assert_array_equal(kept, np.unique(few.to_scipy().row))
