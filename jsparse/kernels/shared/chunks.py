"""Loops over entries in chunks, which bounds the XLA versions' temporary memory."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

Carry = TypeVar("Carry")

# A CPU wants a chunk to stay in its cache. An accelerator wants few, large operations.
_CPU_ELEMENTS = 2**16
_ACCELERATOR_ELEMENTS = 2**24
_FEWEST_ENTRIES = 16


def chunk_length(platform: str, entries: int, width: int) -> int:
    """How many rows of `width` to work on at once."""
    elements = _CPU_ELEMENTS if platform == "cpu" else _ACCELERATOR_ELEMENTS
    return min_dim(entries, max_dim(_FEWEST_ENTRIES, elements // width))


class Chunk(NamedTuple):
    """`length` consecutive positions, of which those that are `wanted` count."""

    start: Array
    length: int
    wanted: Array

    def of(self, array: Array) -> Array:
        """This chunk's rows of `array`."""
        return lax.dynamic_slice_in_dim(
            array, self.start, self.length, allow_negative_indices=False
        )

    def positions(self) -> Array:
        return self.start + jnp.arange(self.length, dtype=np.int32)


def fold_chunks(
    step: Callable[[Carry, Chunk], Carry],
    carry: Carry,
    total: int,
    length: int,
    begin: Array | int = 0,
    end: Array | int | None = None,
) -> Carry:
    """Folds over the positions from `begin` to `end`, of `total`. Each is wanted exactly once.

    Only a CPU should be given bounds that depend on data: a GPU would ask its host for every chunk.
    """
    end = total if end is None else end

    def visit(first: Array | int, carry: Carry) -> Carry:
        # The last chunk overlaps the one before it, so that nothing has to be padded.
        start = jnp.minimum(first, total - length).astype(np.int32)
        positions = start + jnp.arange(length, dtype=np.int32)
        return step(carry, Chunk(start, length, (positions >= first) & (positions < end)))

    if length == total:
        return visit(begin, carry)
    count = -((begin - end) // length)
    stop = np.int32(count) if isinstance(count, int) else jnp.asarray(count, np.int32)
    return lax.fori_loop(np.int32(0), stop, lambda i, c: visit(begin + i * length, c), carry)
