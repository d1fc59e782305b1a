"""The row update for accelerators: its shapes and loops depend on no data, and it has no atomics.

The terms are sorted by id and added up along each run of equal ids. A run's last position then
holds the row's gradient, and is the only one that writes.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, along_rows
from jsparse._core.slices import RowTerms
from jsparse.kernels.group.kernel import Groups
from jsparse.kernels.shared.chunks import Chunk, fold_chunks

# Takes the arrays, some ids and a gradient for each. An id occurs once, or is negative and skipped.
UpdateChunk = Callable[[list[Array], Array, Array], list[Array]]
# The arrays, and the id and the sum of the run that the last chunk ended in.
_Progress = tuple[list[Array], Array, Array]

# Each sum within a block is spelled out, so a longer one costs arithmetic and saves passes.
_BLOCK = 16


def running_sums(terms: Array, ids: Array) -> Array:
    """Each term plus the earlier ones with the same id. Equal ids must be neighbours."""
    count, row_shape = len(ids), terms.shape[1:]
    length = min(count, _BLOCK)
    blocks, missing = math.ceil(count / length), -count % length
    ids = jnp.pad(ids, (0, missing), "edge").reshape(blocks, length)
    terms = jnp.pad(terms, [(0, missing), *[(0, 0)] * len(row_shape)])
    terms = terms.reshape(blocks, length, *row_shape)

    def only(mask: Array, x: Array) -> Array:
        return jnp.where(along_rows(mask, x), x, 0)  # A product would spread one row's infinity.

    counted = (ids[:, :, None] == ids[:, None, :]) & np.tri(length, dtype=bool)[None]
    sums = only(counted, terms[:, None]).sum(axis=2)
    if blocks > 1:
        last_ids = ids[:, -1]
        at_ends = running_sums(only(counted[:, -1], terms).sum(axis=1), last_ids)
        continues = (ids == jnp.roll(last_ids, 1)[:, None]) & (np.arange(blocks) > 0)[:, None]
        sums += only(continues, jnp.roll(at_ends, 1, axis=0)[:, None])
    return sums.reshape(blocks * length, *row_shape)[:count]


def update_along_runs(
    update: UpdateChunk, arrays: list[Array], gradient: RowTerms, groups: Groups, length: int
) -> list[Array]:
    """Takes `length` sorted terms at a time. The sum of an unfinished run goes on to the next."""
    sorted_ids, dtype = groups.keys[:, 0], accumulator_dtype(arrays[0].dtype)
    is_last = jnp.append(sorted_ids[:-1] != sorted_ids[1:], True)

    def update_chunk(state: _Progress, chunk: Chunk) -> _Progress:
        arrays, open_id, open_sum = state
        ids = jnp.where(chunk.wanted, chunk.of(sorted_ids), PADDING - 1)
        sums = running_sums(gradient.rows_at(chunk.of(groups.order), dtype), ids)
        sums += jnp.where(along_rows(ids == open_id, sums), open_sum, 0)
        arrays = update(arrays, jnp.where(chunk.of(is_last), ids, PADDING), sums)
        return arrays, ids[-1], sums[-1:]

    nothing = jnp.zeros((1, *arrays[0].shape[1:]), dtype)
    state = (arrays, jnp.asarray(PADDING, sorted_ids.dtype), nothing)
    return fold_chunks(update_chunk, state, len(sorted_ids), length)[0]
