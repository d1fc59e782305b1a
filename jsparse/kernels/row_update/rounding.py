"""Stochastic rounding to 16-bit floats, with the same noise as `numbers.h`."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import DTypeLike
from jsparse._core.indexing import along_rows
from jsparse.kernels.shared.hashing import scramble


def seed_for(step: Array, leaf: int) -> Array:
    """The seed of one step's noise for one of a model's arrays."""
    return scramble(scramble(step.astype(np.uint32)) + np.uint32(leaf))


def round_rows(rows: Array, dtype: DTypeLike, ids: Array, seed: Array | None) -> Array:
    """Casts the rows `ids` of a table to its dtype: to nearest, or at random if given a seed."""
    if seed is None or rows.dtype == dtype:
        return rows.astype(dtype)
    columns = jnp.arange(math.prod(rows.shape[1:]), dtype=np.uint32).reshape(1, *rows.shape[1:])
    noise = scramble(along_rows(scramble(seed + ids.astype(np.uint32)), rows) + columns) >> 16
    exact = lax.stop_gradient(rows)
    if dtype == jnp.bfloat16:
        bits = (lax.bitcast_convert_type(exact, np.uint32) + noise) & np.uint32(0xFFFF0000)
        rounded = lax.bitcast_convert_type(bits, np.float32)
    else:
        info = jnp.finfo(dtype)
        exponent = jnp.maximum(jnp.frexp(exact)[1] - 1, info.minexp)
        spacing = jnp.ldexp(jnp.ones_like(exact), exponent - info.nmant)
        steps = jnp.abs(exact) / spacing
        is_rounded_up = steps - jnp.floor(steps) + noise.astype(np.float32) / 2**16 >= 1
        rounded = jnp.copysign(
            (jnp.floor(steps) + is_rounded_up.astype(np.float32)) * spacing, exact
        )
    # Adding the difference keeps the derivative of a plain cast.
    return jnp.where(jnp.isfinite(exact), rounded + (rows - exact), rows).astype(dtype)
