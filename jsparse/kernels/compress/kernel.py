"""Compressed rows: the form in which the native spmm reads a pattern."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.dimensions import is_symbolic
from jsparse._core.indexing import PADDING, in_range, take_rows
from jsparse.kernels.group.kernel import sort_scratch
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel


class CompressedRows(NamedTuple):
    """Entries sorted by row, stably, without padding. The arrays end in -1 where it was."""

    offsets: Array  # [rows + 1]: row r owns the positions from offsets[r] up to offsets[r + 1].
    sources: Array  # [slots]: the column at each position.
    slots: Array | None  # [slots]: the slot at each position. None: position k has slot k.


def compress(rows: Array, cols: Array, num_rows: int, num_cols: int) -> CompressedRows:
    """The compressed rows of the entries `(rows[k], cols[k])` that lie in range."""
    require_countable(rows.shape[0])
    return _kernel(rows, cols, num_rows=num_rows, num_cols=num_cols)


def _result_types(rows: Shaped, cols: Shaped, *, num_rows: int, num_cols: int) -> CompressedRows:
    shapes = [(num_rows + 1,), cols.shape, cols.shape]
    return CompressedRows._make(map(jax.ShapeDtypeStruct, shapes, [np.int32, cols.dtype, np.int32]))


def _with_xla(
    platform: str, rows: Array, cols: Array, *, num_rows: int, num_cols: int
) -> CompressedRows:
    rows = jnp.where(in_range(rows, num_rows) & in_range(cols, num_cols), rows, num_rows)
    rows, slots = lax.sort([rows, jnp.arange(rows.shape[0], dtype=np.int32)], num_keys=1)
    slots = jnp.where(rows < num_rows, slots, PADDING)
    counts = jnp.zeros(num_rows + 1, np.int32).at[rows].add(1, indices_are_sorted=True)
    offsets = jnp.cumsum(counts, dtype=np.int32) - counts
    return CompressedRows(offsets, take_rows(cols, slots, PADDING), slots)


def compress_natively(
    platform: str, rows: Array, cols: Array, *, num_rows: int, num_cols: int
) -> CompressedRows:
    if rows.shape[0] == 0 or is_symbolic(num_cols):
        return _with_xla(platform, rows, cols, num_rows=num_rows, num_cols=num_cols)
    types = _result_types(rows, cols, num_rows=num_rows, num_cols=num_cols)
    results = [*jax.tree.leaves(types), *sort_scratch(platform, rows.shape[0], other_work=num_rows)]
    compressed = call_native(platform, "compress", results, rows, cols, num_cols=np.int64(num_cols))
    return CompressedRows(*compressed[: len(types)])


_kernel = Kernel("compress", result_types=_result_types, xla=_with_xla, native=compress_natively)
