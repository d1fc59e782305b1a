"""`factorized`, and factors and functions as preconditioners."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse

from helpers import assert_close, random_values
from matrices import densify, derivatives, positive_definite, scrambled, unsymmetric


@pytest.mark.sweep(3)
@pytest.mark.parametrize("is_definite", [True, False])
def test_a_factor_is_a_pytree_that_solves_any_right_side(rng, implementation, is_definite):
    make = positive_definite if is_definite else unsymmetric
    dense = np.stack([make(rng, 7, 0.4, np.float32) for _ in range(2)])
    solve = jsparse.factorized(scrambled(rng, dense), positive_definite=is_definite)
    b = random_values(rng, (2, 7, 3))
    assert_close(pickle.loads(pickle.dumps(solve))(b), np.linalg.solve(dense, b))
    mapped = jax.jit(lambda solve, b: jax.vmap(solve, -1, -1)(b))
    assert_close(mapped(solve, b), np.linalg.solve(dense, b))


@pytest.mark.promotes
def test_a_real_factor_solves_complex_systems_with_their_derivatives(rng, x64):
    a, b = scrambled(rng, positive_definite(rng, 6, 0.5)), random_values(rng, 6, np.complex128)
    rows, cols = np.asarray(a.indices).T.clip(0, 5)

    def matrix(scales):
        return a.with_values(np.nan_to_num(a.values) * scales[rows] * scales[cols])

    def ours(scales, b):
        solve = jsparse.factorized(matrix(scales), positive_definite=True)
        return solve(solve(b))

    def theirs(scales, b):
        return jnp.linalg.matrix_power(densify(matrix(scales)), -2) @ b

    scales = rng.uniform(1, 2, 6)
    assert_close(derivatives(ours, scales, b), derivatives(theirs, scales, b), 1e-9)


@pytest.mark.parametrize("is_definite", [True, False])
def test_a_bad_matrix_is_reported_when_it_is_factored(is_definite):
    a = jsparse.diags([1.0, 0.0])
    with pytest.raises(ValueError, match="pivot"):
        jsparse.factorized(a, positive_definite=is_definite)
    solve = jsparse.factorized(a, positive_definite=is_definite, on_error="nan")
    assert np.isnan(solve(jnp.ones(2))).all()
    empty = jsparse.factorized(jsparse.SparseTensor([], [], (0, 0)), positive_definite=is_definite)
    assert empty(jnp.ones((0, 3))).shape == (0, 3)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("method", "make", "precondition"),
    [
        ("cg", positive_definite, jsparse.cholesky),
        ("bicgstab", unsymmetric, jsparse.factorized),
        ("gmres", unsymmetric, lambda a: lambda r: jsparse.solve(a, r)),
    ],
    ids=["triangle", "factor", "function"],
)
def test_an_exact_preconditioner_needs_one_iteration_in_both_passes(
    rng, x64, method, make, precondition
):
    dense, (b, weights) = make(rng, 10, 0.4, np.complex128), random_values(rng, (2, 10), complex)
    a = scrambled(rng, dense)

    @jax.jit
    def solve(values, b):
        matrix = a.with_values(values)
        options = {"maxiter": 1, "preconditioner": precondition(matrix)}
        return jsparse.solve(matrix, b, method=method, **options)

    x, pull_back = jax.vjp(solve, a.values, b)
    expected = np.linalg.solve(dense, b), np.linalg.solve(dense.T, weights)
    assert_close((x, pull_back(jnp.asarray(weights))[1]), expected, 1e-9)


@pytest.mark.parametrize(
    ("method", "preconditioner", "message"),
    [
        ("cg", lambda a: a, "must be a lower triangular factor"),
        ("cg", lambda a: jsparse.eye(2), r"`preconditioner` has shape \(2, 2\)"),
        ("cg", lambda a: lambda r: r[1:], r"returns arrays of shapes \[\(2,\)\]"),
        ("cg", lambda a: np.eye(3), "For a dense inverse"),
        ("direct", lambda a: abs, "`preconditioner` means nothing to method='direct'"),
    ],
)
def test_bad_preconditioners(method, preconditioner, message):
    a = jsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (3, 3))
    with pytest.raises(ValueError, match=message):
        jsparse.solve(a, jnp.ones(3), method=method, preconditioner=preconditioner(a))
