"""Marks: a bit for each slot and column, set where the slot's message is its row's extreme."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.dimensions import ceil_div

_PER_WORD = 32


def marks_type(slots: int, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((slots, ceil_div(width, _PER_WORD)), np.uint32)


def packed(is_marked: Array) -> Array:
    """The marks of `[slots, width]` booleans."""
    slots, words = marks_type(*is_marked.shape).shape
    bits = jnp.pad(is_marked, ((0, 0), (0, words * _PER_WORD - is_marked.shape[1])))
    bits = bits.reshape(slots, words, _PER_WORD).astype(np.uint32)
    return (bits << lax.broadcasted_iota(np.uint32, bits.shape, 2)).sum(axis=2, dtype=np.uint32)


def unpacked(marks: Array, width: int) -> Array:
    """The `[slots, width]` booleans of these marks."""
    bits = marks[:, :, None] >> lax.broadcasted_iota(np.uint32, (1, 1, _PER_WORD), 2)
    return lax.collapse(bits & 1, 1, 3)[:, :width] == 1
