import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import jsparse

from helpers import assert_close, random_values
from matrices import densify, derivatives, grid_laplacian, positive_definite, scrambled, unsymmetric

METHODS = {
    "cholesky": (positive_definite, {"positive_definite": True}),
    "lu": (unsymmetric, {}),
    "cg": (positive_definite, {"method": "cg"}),
    "bicgstab": (unsymmetric, {"method": "bicgstab"}),
    "gmres": (unsymmetric, {"method": "gmres", "restart": 5}),
}


def against_dense(rng, matrix, b, ours, theirs):
    a = scrambled(rng, matrix)
    actual = derivatives(lambda values, b: ours(a.with_values(values), b), a.values, b)
    expected = derivatives(lambda values, b: theirs(densify(a.with_values(values)), b), a.values, b)
    assert_close(actual, expected, 1e-8)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("method", ["cg", "lu", "cholesky"])
def test_complex_derivatives_match_dense_jax(rng, x64, method):
    make, options = METHODS[method]
    matrix, b = make(rng, 12, 0.3, np.complex128), random_values(rng, 12, np.complex128)
    against_dense(rng, matrix, b, functools.partial(jsparse.solve, **options), jnp.linalg.solve)


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_with_many_sides_and_its_gradient(rng, x64, method):
    make, options = METHODS[method]
    dense = np.stack([make(rng, 10, 0.3) for _ in range(2)])
    b = random_values(rng, (2, 10, 3), np.float64) * np.reshape([1e-20, 1e20], (2, 1, 1))
    b[1, :, 2] = 0
    weights, a = random_values(rng, b.shape, np.float64), scrambled(rng, dense)

    @jax.jit
    def run(values, b):
        x, pull_back = jax.vjp(
            lambda v, b: jsparse.solve(a.with_values(v), b, **options), values, b
        )
        return x, *pull_back(jnp.asarray(weights))

    x, of_values, of_b = run(a.values, b)
    expected, adjoint = np.linalg.solve(dense, b), np.linalg.solve(dense.mT, weights)
    np.testing.assert_allclose(x, expected, 1e-6)
    np.testing.assert_allclose(of_b, adjoint, 1e-6)
    kept = np.asarray(a.entry_mask())
    at_entries = -(adjoint @ expected.mT)[tuple(np.asarray(a.indices)[kept].T)]
    np.testing.assert_allclose(np.asarray(of_values)[kept], at_entries, 1e-5)
    assert not np.asarray(of_values)[~kept].any()


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("implementation", "lower", "adjoint", "unit"),
    [("native", True, False, False), ("native", False, True, True), ("xla", False, False, False)],
    indirect=["implementation"],
)
def test_triangular_solve_reads_one_triangle(rng, x64, implementation, lower, adjoint, unit):
    def dense(matrix, b):
        part = (jnp.tril if lower else jnp.triu)(matrix)
        part = jnp.fill_diagonal(part, 1, inplace=False) if unit else part
        return jnp.linalg.solve(part.conj().T if adjoint else part, b)

    ours = functools.partial(
        jsparse.triangular_solve, lower=lower, adjoint=adjoint, unit_diagonal=unit
    )
    b = random_values(rng, (8, 2), np.complex128)
    against_dense(rng, unsymmetric(rng, 8, 0.4, np.complex128), b, ours, dense)


def test_lu_pivots_and_scales_and_its_gradient_reuses_the_factor(rng, x64, monkeypatch):
    rows, cols = 10.0 ** rng.integers(-12, 12, (20, 1)), 10.0 ** rng.integers(-3, 3, 20)
    plain, x = unsymmetric(rng, 20)[rng.permutation(20)], rng.uniform(1, 2, 20) / cols
    dense, calls, splu = rows * plain * cols, [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda a: calls.append(a) or splu(a))

    @jax.jit
    def run(a, b):
        solution, pull_back = jax.vjp(functools.partial(jsparse.solve, a), b)
        return solution, pull_back(jnp.asarray(cols))[0]

    solution, gradient = run(scrambled(rng, dense), dense @ x)
    np.testing.assert_allclose(solution, x, 1e-10)
    np.testing.assert_allclose(gradient, np.linalg.solve(plain.T, np.ones(20)) / rows[:, 0], 1e-10)
    assert len(calls) == 1


def test_large_solves_on_the_host_may_occupy_every_thread():
    a = jsparse.diags([-1.0, 4.0, -1.0], [-1, 0, 1], (20_000, 20_000))

    @jax.jit
    def run(a, b):
        return [jsparse.solve(a, scale * b, on_error="nan")[10_000] for scale in range(1, 10)]

    for _ in range(3):
        assert_close(np.array(run(a, jnp.full(20_000, 2.0))), np.arange(1, 10))


def full(rows):
    dense = np.float32(rows)
    return jsparse.SparseTensor(np.argwhere(np.ones_like(dense)), dense.ravel(), dense.shape)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 0, 2], [3, 0, 4], [5, 0, 7]], "pivot of column 1 is 0"),
        ([[1, 0, 0], [0, 1, 2], [0, 2, 4]], "pivot of column [12] is 0"),
        ([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]], "singular to working precision"),
        ([[1, 0, 0], [0, 1, 0], [0, 0, np.nan]], "pivot of column 2 is not finite"),
    ],
)
def test_lu_names_a_bad_pivot(rows, message):
    with pytest.raises(ValueError, match=message):
        jsparse.solve(full(rows), jnp.ones(3))
    assert np.isnan(jsparse.solve(full(rows), jnp.ones(3), on_error="nan")).all()


def test_lu_takes_a_graded_matrix_whose_solution_rounding_hardly_moves():
    growing = jsparse.diags([1.0, -2.0], [0, -1], (30, 30))
    assert jsparse.solve(growing, np.eye(30)[0]).tolist() == [2**k for k in range(30)]


def test_a_false_declaration_is_refused():
    with pytest.raises(ValueError, match="not Hermitian"):
        jsparse.solve(full([[2, 1], [1.01, 2]]), jnp.ones(2), positive_definite=True)
    batch = full([[[2, 1], [1, 2]], [[1, 0], [0, 0]]])
    with pytest.raises(ValueError, match=r"pivot of row 1 of matrix \[1\]"):
        jsparse.triangular_solve(batch, jnp.ones((2, 2)))


def test_iterations_that_fall_short_are_reported_and_a_good_guess_needs_none():
    matrix = grid_laplacian(8, np.float32)
    a, b = jsparse.SparseTensor.from_scipy(matrix), matrix @ np.arange(64, dtype=np.float32)
    solve = functools.partial(jsparse.solve, a, method="cg", maxiter=2, preconditioner=None)
    with pytest.raises(
        ValueError, match=r"cg did not converge in 2 iterations: the residual is 0\."
    ):
        solve(b, x0=jnp.zeros(64))
    assert_close(solve(b, x0=jnp.arange(64.0)), np.arange(64))
    # The solve in the backward pass has no such guess.
    with pytest.raises(Exception, match="cg did not converge"):
        jax.block_until_ready(jax.jit(jax.grad(lambda b: solve(b, x0=jnp.arange(64.0)).sum()))(b))


def test_a_residual_that_only_rounding_leaves_is_accepted_but_not_a_singular_one():
    a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (300, 300))
    b, points = jnp.full(300, 0.1), np.arange(1, 301)
    x = jsparse.solve(a, b, method="cg", on_error="nan")
    np.testing.assert_allclose(x, 0.05 * points * (301 - points), 1e-4)
    floating = a.with_values(a.values.at[np.array([299, 598])].set(1))
    assert np.isnan(jsparse.solve(floating, b, method="cg", on_error="nan")).all()


@pytest.mark.parametrize("dtype", [np.int32, jnp.bfloat16])
def test_integers_and_narrow_floats_are_solved_in_float32(dtype):
    x = jsparse.solve(jsparse.diags(jnp.array([2, 4], dtype)), jnp.ones(2, dtype))
    assert (x.tolist(), x.dtype) == ([0.5, 0.25], np.float32 if dtype == np.int32 else dtype)


def test_empty_systems():
    assert jsparse.solve(jsparse.SparseTensor([], [], (0, 0)), jnp.ones((0, 3))).shape == (0, 3)
    for options in ({}, {"positive_definite": True}):
        with pytest.raises(ValueError, match="pivot"):
            jsparse.solve(jsparse.SparseTensor([], [], (2, 2)), jnp.ones(2), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": np.ones(3)}, r"`b` has shape \(3,\)"),
        ({"a": full([[1, 2, 3]])}, "must be square"),
        ({"a": np.eye(2)}, "must be a SparseTensor"),
        ({"method": "qr"}, "`method` is 'qr'"),
        ({"tol": 1e-3}, "`tol` means nothing to method='direct'"),
        ({"method": "cg", "tol": 0}, "must be a positive number"),
        ({"method": "cg", "x0": np.ones(3)}, "`x0` has shape"),
        ({"method": "cg", "preconditioner": "ilu"}, "`preconditioner` is 'ilu'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jsparse.solve(**{"a": full(np.eye(2)), "b": np.ones(2)} | options)
