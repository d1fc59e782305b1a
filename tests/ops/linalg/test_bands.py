import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jsparse

from helpers import assert_close, dense_of, messy_tensor


def test_diagonals_and_triangles_of_a_batch(rng):
    a, offsets = messy_tensor(rng, (2, 4, 6), 40), (-4, -1, 0, 3, 2**40)
    ops = (jsparse.diagonal, jsparse.tril, jsparse.triu)
    actual = jax.jit(lambda a: [[op(a, k) for op in ops] for k in offsets])(a)
    dense = dense_of(a)
    for results, k in zip(actual, np.minimum(offsets, 9), strict=True):
        assert_close(results, [np.diagonal(dense, k, 1, 2), np.tril(dense, k), np.triu(dense, k)])


def test_a_triangle_that_does_not_fit_is_reported():
    with pytest.raises(ValueError, match="Pass capacity=3 or more"):
        jsparse.tril(jsparse.diags(jnp.ones(3)), capacity=2)


def test_diags_matches_scipy():
    diagonals, offsets = [[1.0, 2.0], 5.0, [6.0]], [-1, 0, 3]
    expected = scipy.sparse.diags_array([[1.0, 2], [5] * 3, [6]], offsets=offsets, shape=(3, 4))
    assert_close(jsparse.diags(diagonals, offsets, (3, 4)), expected.toarray())
    assert_close(jsparse.diags([1.0, 2.0], -2), np.diag([1.0, 2.0], -2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1.0]], [0, 1]), "1 `diagonals` and 2 `offsets`"),
        ((1.0,), "Scalars alone need it"),
        (([[1.0, 2.0], [3.0, 4.0]], [0, 1]), r"that diagonal has shape \(1,\)"),
        (([1.0], 0.5), "`offsets` must be an integer"),
    ],
)
def test_diags_refuses(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jsparse.diags(*arguments)


@pytest.mark.parametrize(
    ("mode", "powers", "loops"),
    [("symmetric", (0.5, 0.5), False), ("row", (1, 0), True), ("column", (0, 1), False)],
)
def test_normalized_adjacency_with_isolated_nodes(rng, mode, powers, loops):
    a = messy_tensor(rng, (2, 9, 9))
    a = a.with_values(np.abs(a.values))

    def total(values):
        result = jsparse.normalize_adjacency(a.with_values(values), mode, add_self_loops=loops)
        return (result.values**2).sum(), result

    gradient, result = jax.jit(jax.grad(total, has_aux=True))(a.values)
    dense = dense_of(a) + loops * np.eye(9)
    divisors = dense.sum(2, keepdims=True) ** powers[0] * dense.sum(1, keepdims=True) ** powers[1]
    assert_close(result, dense / np.where(divisors == 0, 1, divisors))
    assert np.isfinite(gradient).all()


def test_a_negative_degree_has_no_root():
    a = jsparse.SparseTensor([[0, 1], [1, 0], [1, 1]], [2.0, 2.0, -5.0], (2, 2))
    with pytest.raises(ValueError, match=r"adds up to -3.*mode='row'"):
        jsparse.normalize_adjacency(a)
    with pytest.raises(Exception, match="adds up to -3"):
        jax.block_until_ready(jax.jit(jsparse.normalize_adjacency)(a))
    assert np.isnan(jsparse.normalize_adjacency(a, on_error="nan").values).all()
    assert_close(jsparse.normalize_adjacency(a, "row").values, np.array([1, -2 / 3, 5 / 3]))


def test_a_normalization_can_be_exported():
    a = jsparse.SparseTensor([[0, 1], [1, 0], [1, 1]], [2.0, 2.0, 6.0], (2, 2))
    with jsparse.use_implementation("xla"):
        weights = jax.jit(lambda x: jsparse.normalize_adjacency(a.with_values(x)).values)
        exported = jax.export.export(weights)(a.values)
    assert_close(exported.call(a.values), np.array([0.5, 0.5, 0.75]))
