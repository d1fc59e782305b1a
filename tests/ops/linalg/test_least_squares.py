import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse

from helpers import assert_close, random_values
from matrices import densify, derivatives, scrambled


def rectangle(rng, shape, dtype=np.float64):
    mask = (rng.random(shape) < 0.4) | np.eye(*shape[-2:], dtype=bool)
    return random_values(rng, shape, dtype) * mask


@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
def test_a_batch_of_any_rank_and_scale_gets_the_shortest_solutions(rng, x64, shape):
    dense = rectangle(rng, (4, *shape))
    dense[1, :, :4], dense[1, :4] = dense[1, :, 4:8], 0
    dense[2] *= 1e-170
    dense[3] = 0
    b = random_values(rng, (4, shape[0], 3), np.float64) * [1, 1e100, 0]
    x, expected = jsparse.lstsq(scrambled(rng, dense), b), np.linalg.pinv(dense) @ b
    scales = abs(expected).max(axis=1, keepdims=True).clip(1)
    assert_close(x / scales, expected / scales, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dtype"), [((9, 5), np.float64), ((5, 9), np.complex128)])
def test_derivatives_match_dense_jax(rng, x64, shape, dtype):
    a, b = scrambled(rng, rectangle(rng, shape, dtype)), random_values(rng, shape[0], dtype)
    actual = derivatives(lambda values, b: jsparse.lstsq(a.with_values(values), b), a.values, b)
    expected = derivatives(
        lambda values, b: jnp.linalg.pinv(densify(a.with_values(values))) @ b, a.values, b
    )
    assert_close(actual, expected, 1e-8)


def test_damping_is_ridge_regression_and_has_a_gradient(rng):
    dense, b = rectangle(rng, (6, 8), np.float32), random_values(rng, 6)
    a, gram = scrambled(rng, dense), dense.T @ dense + 0.25 * np.eye(8)
    x, slope = jax.jvp(lambda damp: jsparse.lstsq(a, b, damp=damp), (0.5,), (1.0,))
    expected = np.linalg.solve(gram, dense.T @ b)
    assert_close((x, slope), (expected, -np.linalg.solve(gram, expected)), 1e-4)


def test_failures_are_errors_in_the_backward_pass_too():
    a, easy = jsparse.diags(jnp.arange(1.0, 6)), jnp.eye(5)[0]
    with pytest.raises(ValueError, match="did not converge in 2 iterations"):
        jsparse.lstsq(a, jnp.ones(5), maxiter=2)
    with pytest.raises(ValueError, match="not finite"):
        jsparse.lstsq(a, np.nan * easy, maxiter=2)
    assert_close(jsparse.lstsq(a, easy, maxiter=2), easy)
    with pytest.raises(Exception, match="did not converge in 2 iterations"):
        jax.block_until_ready(jax.grad(lambda b: jsparse.lstsq(a, b, maxiter=2).sum())(easy))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2)])
def test_a_matrix_without_entries_gives_zeros(shape):
    x = jsparse.lstsq(jsparse.SparseTensor([], [], shape), jnp.ones((shape[0], 2)))
    assert_close(x, np.zeros((shape[1], 2)))
