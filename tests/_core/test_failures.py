"""`on_error="raise"` under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jsparse

FITS, OVERFLOWS = np.float32([0, 3, 0]), np.float32([1, 2, 3])


def total(dense):
    return (jsparse.from_dense(dense, capacity=2).values ** 2).sum()


def in_a_batch(function):
    return lambda x: jax.vmap(function)(jnp.stack([FITS, x, FITS]))[1]


TRANSFORMED = {
    "jit": total,
    "vmap": in_a_batch(total),
    "vmap of vmap": in_a_batch(in_a_batch(total)),
    "vmap of cond": in_a_batch(lambda x: lax.cond(x[1] > 0, total, jnp.sum, x)),
    "scan": lambda x: lax.map(total, jnp.stack([FITS, x]))[1],
    "grad": lambda x: 1.5 * jax.grad(total)(x)[1],
    "grad of checkpoint": lambda x: 1.5 * jax.grad(jax.checkpoint(total))(x)[1],
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_raises_only_on_failure(name):
    function = jax.jit(TRANSFORMED[name])
    assert function(FITS) == 9
    with pytest.raises(Exception, match="capacity=3 or more"):
        function(OVERFLOWS).block_until_ready()


def test_the_callback_is_declared_to_have_an_effect():
    """JAX leaves an exception from a pure one undefined."""
    text = jax.jit(total).lower(FITS).as_text()
    (callback,) = (line for line in text.splitlines() if "callback" in line)
    assert "has_side_effect = true" in callback
