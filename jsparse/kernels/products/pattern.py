"""The (row, column) pairs that spmm and sddmm work on."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.dimensions import exceeds
from jsparse._core.indexing import PADDING, in_range
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.shared.chunks import Chunk


class Pattern(NamedTuple):
    """Slot k is the entry `(rows[k], cols[k])`, or padding if either is out of range."""

    rows: Array | None  # None: slot k has row k. Only one of the two may be None.
    cols: Array | None
    # The same entries compressed, where that was done beforehand.
    by_row: CompressedRows | None = None
    by_col: CompressedRows | None = None

    @property
    def _given(self) -> Array:
        return next(ids for ids in (self.rows, self.cols) if ids is not None)

    @property
    def capacity(self) -> int:
        return self._given.shape[-1]

    def transposed(self) -> "Pattern":
        return Pattern(self.cols, self.rows, self.by_col, self.by_row)

    def with_one_dtype(self) -> "Pattern":
        if self.rows is None or self.cols is None or self.rows.dtype == self.cols.dtype:
            return self
        return Pattern(self.rows.astype(np.int64), self.cols.astype(np.int64))

    def spelled_out(self) -> tuple[Array, Array]:
        """The rows and the columns, neither of them None."""
        own = jnp.arange(self.capacity, dtype=self._given.dtype)
        return own if self.rows is None else self.rows, own if self.cols is None else self.cols

    def of_entries(self, num_rows: int, num_cols: int) -> tuple[Array, Array]:
        """The rows and the columns, which are both -1 for padding."""
        rows, cols = self.spelled_out()
        is_entry = in_range(rows, num_rows) & in_range(cols, num_cols)
        return jnp.where(is_entry, rows, PADDING), jnp.where(is_entry, cols, PADDING)

    def on_gathered_rows(self, num_cols: int) -> "Pattern":
        """The same entries, for an operand that holds `x[cols[k]]` in row k."""
        rows, cols = self.spelled_out()
        return Pattern(jnp.where(in_range(cols, num_cols), rows, PADDING), None)

    def in_chunk(self, chunk: Chunk, num_rows: int, num_cols: int) -> tuple[Array, Array, Array]:
        """The chunk's rows and columns, and which of its slots are entries."""
        rows = chunk.positions() if self.rows is None else chunk.of(self.rows)
        cols = chunk.positions() if self.cols is None else chunk.of(self.cols)
        return rows, cols, in_range(rows, num_rows) & in_range(cols, num_cols)


def with_batch(x: Array, is_batched: bool, size: int) -> Array:
    return x if is_batched else jnp.broadcast_to(x, (size, *x.shape))


def fold_batch(ids: Array, bound: int) -> Array:
    """Turns `[batch, slots]` ids below `bound` into ids of the `batch * bound` stacked rows."""
    size = ids.shape[0]
    if exceeds(size * bound - 1, np.iinfo(ids.dtype).max):
        raise ValueError(
            f"A batch of {size} times {bound} rows does not fit in {ids.dtype}. Map a smaller "
            "batch, or use int64 indices with jax.config.update('jax_enable_x64', True)."
        )
    firsts = jnp.arange(size, dtype=ids.dtype)[:, None] * bound
    return jnp.where(in_range(ids, bound), ids + firsts, PADDING).reshape(ids.size)
