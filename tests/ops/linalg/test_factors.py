import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jsparse

from helpers import assert_close, dense_of
from matrices import densify, derivatives, grid_laplacian, positive_definite, scrambled


def test_factor_has_the_exact_pattern_in_row_major_order(rng, implementation, x64):
    dense, order = positive_definite(rng, 30, 0.1, np.complex128), rng.permutation(30)
    factor = jsparse.cholesky(scrambled(rng, dense), order)
    expected = np.linalg.cholesky(dense[order][:, order])
    assert factor.indices.tolist() == np.argwhere(expected).tolist()
    assert_close(factor, expected, 1e-12)


def test_one_triangle_stands_for_both_in_each_matrix_of_a_batch(rng):
    dense = np.stack([positive_definite(rng, 9, 0.4, np.complex64) for _ in range(3)])
    lower = scrambled(rng, np.tril(dense))
    orders = np.asarray(jsparse.amd_ordering(lower))
    permuted = np.stack([matrix[p][:, p] for matrix, p in zip(dense, orders, strict=True)])
    assert_close(jsparse.cholesky(lower, orders), np.linalg.cholesky(permuted))


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("xla", np.complex128), ("native", np.complex128), ("native", np.float64)],
    indirect=["implementation"],
)
def test_derivatives_match_dense_jax(rng, implementation, x64, dtype):
    a = scrambled(rng, positive_definite(rng, 40, 0.08, dtype))
    analysis = jsparse.analyze_cholesky(a)
    order = analysis.permutation

    def ours(values):
        matrix = a.with_values(values)
        factor = densify(jsparse.cholesky(matrix, analysis=analysis))
        return jnp.append(factor, jsparse.logdet(matrix, analysis=analysis).astype(dtype))

    def dense(values):
        factor = jnp.linalg.cholesky(densify(a.with_values(values))[order][:, order])
        return jnp.append(factor, 2 * jnp.log(jnp.diag(factor).real).sum().astype(dtype))

    assert_close(derivatives(ours, a.values), derivatives(dense, a.values), 1e-9)


def test_logdet_of_a_batch_has_the_inverse_as_its_gradient(rng, x64):
    dense = np.stack([positive_definite(rng, 8, 0.4) for _ in range(2)])
    a = jsparse.SparseTensor(np.argwhere(dense), dense[dense != 0], dense.shape)
    logs, pull_back = jax.vjp(lambda values: jsparse.logdet(a.with_values(values)), a.values)
    assert_close(logs, np.linalg.slogdet(dense)[1], 1e-12)
    assert_close(pull_back(jnp.ones(2))[0], np.linalg.inv(dense)[dense != 0], 1e-12)


def test_ordering_cuts_the_fill_of_a_grid(implementation):
    a = jsparse.SparseTensor.from_scipy(grid_laplacian(30))
    natural = jsparse.analyze_cholesky(a, np.arange(900)).factor_entries
    assert natural == 30 * 900 + 29  # The band fills up.
    assert jsparse.analyze_cholesky(a).factor_entries < natural / 2


def pair(*values):
    return jsparse.SparseTensor([[0, 0], [0, 1], [1, 0], [1, 1]], np.float32(values), (2, 2))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((1, 3, 3, 1), "not positive definite: the pivot of row 1 is -8"),
        ((1, 1, 1, 1), "the pivot of row 1 is 0"),
        ((np.nan, 0, 0, 1), "the pivot of row 0 is nan"),
        ((1, 0, 0, np.inf), "the pivot of row 1 is inf"),
        ((2, 1, 0, 2), "not Hermitian: row"),
    ],
)
def test_bad_matrices_are_named(implementation, values, message):
    with pytest.raises(ValueError, match=message):
        jsparse.cholesky(pair(*values))
    assert np.isnan(jsparse.cholesky(pair(*values), on_error="nan").values).all()


def test_failure_under_jit_raises_or_spoils_only_its_own_example():
    def logdet(values, **options):
        return jsparse.logdet(pair(1, 0, 0, 1).with_values(values), **options)

    batch = jnp.array([[2.0, 1, 1, 2], [1, 3, 3, 1]])
    with pytest.raises(Exception, match="the pivot of row"):
        jax.block_until_ready(jax.jit(jax.grad(logdet))(batch[1]))
    run = jax.jit(jax.vmap(jax.value_and_grad(lambda values: logdet(values, on_error="nan"))))
    logs, gradients = run(batch)
    assert_close((logs[0], gradients[0]), (np.log(3), np.array([2, -1, -1, 2]) / 3))
    assert np.isnan(logs[1]) and np.isnan(gradients[1]).all()


def test_a_singular_matrix_is_found_whichever_way_its_last_pivot_rounds(rng):
    edges = scipy.sparse.triu(grid_laplacian(12), 1).tocoo()
    outcomes = set()
    for _ in range(12):
        weights = scipy.sparse.coo_array((rng.uniform(1, 2, edges.nnz), edges.coords), edges.shape)
        laplacian = scipy.sparse.csgraph.laplacian((weights + weights.T).tocsr()).tocsr()
        with pytest.raises(ValueError, match="the pivot of row") as error:
            jsparse.logdet(jsparse.SparseTensor.from_scipy(laplacian))
        outcomes.add("singular" in str(error.value))
    assert outcomes == {True, False}
    nearby = (laplacian + 1e-4 * scipy.sparse.eye_array(144)).tocsr()
    expected = np.linalg.slogdet(nearby.toarray())[1]
    assert_close(jsparse.logdet(jsparse.SparseTensor.from_scipy(nearby)), expected, 1e-4)


def test_an_analysis_serves_traced_indices_but_no_others():
    a = pair(4, 2, 2, 10)
    analysis = pickle.loads(pickle.dumps(jsparse.analyze_cholesky(a, [0, 1])))
    factor = jax.jit(lambda a, analysis: jsparse.cholesky(a, analysis=analysis))
    assert dense_of(factor(a, analysis)).tolist() == [[2, 0], [1, 3]]
    with pytest.raises(Exception, match="does not have the entries that `analysis` was made for"):
        jax.block_until_ready(
            factor(jsparse.SparseTensor(a.indices[::-1], a.values, a.shape), analysis)
        )
    assert dense_of(factor(jsparse.with_capacity(a, 5), analysis)).tolist() == [[2, 0], [1, 3]]
    with pytest.raises(ValueError, match="capacity 2, but `analysis` is for"):
        factor(jsparse.eye(2), analysis)
    with pytest.raises(TypeError, match="analyze_cholesky"):
        jax.jit(jsparse.cholesky)(a)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (2, 0, 0)])
def test_empty_matrices(shape):
    a = jsparse.SparseTensor([], [], shape)
    assert (jsparse.cholesky(a).shape, jsparse.amd_ordering(a).shape) == (shape, shape[:-1])
    assert_close(jsparse.logdet(a), np.zeros(shape[:-2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"permutation": [0, 0]}, "each of 0 to 1 exactly once"),
        ({"permutation": [0.0, 1.0]}, "must be integers"),
        ({"permutation": [0, 1], "analysis": 1}, "not beside `analysis`"),
        ({"analysis": "amd"}, "must come from analyze_cholesky"),
        ({"on_error": "drop"}, "`on_error` is 'drop'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jsparse.cholesky(pair(1, 0, 0, 1), **options)
