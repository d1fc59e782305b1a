"""Arithmetic that several rules share."""

import jax.numpy as jnp
from jax import Array


def under_root(eps: Array | float, like: Array) -> Array:
    """`eps`, but at least the smallest normal number, so that a zero gradient gives no 0 / 0."""
    return jnp.maximum(jnp.asarray(eps, like.dtype), jnp.finfo(like.dtype).tiny)


def beside_root(eps: Array | float, like: Array) -> Array:
    """The same for an `eps` that is added to a root. It covers squares that underflow too."""
    return jnp.maximum(jnp.asarray(eps, like.dtype), jnp.sqrt(jnp.finfo(like.dtype).tiny))


def shrink(x: Array, amount: Array | float) -> Array:
    """Moves `x` towards zero by `amount`, and no further."""
    return x - jnp.clip(x, -amount, amount)
