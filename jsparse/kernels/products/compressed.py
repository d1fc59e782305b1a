"""What the kernels that read compressed rows have in common."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.indexing import PADDING, take_rows
from jsparse.kernels.compress.kernel import CompressedRows, compress
from jsparse.kernels.products.pattern import Pattern

NATIVE_SCALARS = tuple(map(np.dtype, (np.float32, np.float64, np.complex64, np.complex128)))


def with_rows(pattern: Pattern, num_rows: int, num_cols: int) -> Pattern:
    """Adds the compressed rows, unless they are there."""
    return pattern._replace(by_row=compressed_rows(pattern, num_rows, num_cols))


def compressed_rows(pattern: Pattern, num_rows: int, num_cols: int) -> CompressedRows:
    return pattern.by_row or compress(*pattern.spelled_out(), num_rows, num_cols)


def owners(ends: Array, size: int) -> Array:
    """For each of `size` positions, the number of `ends` that it has reached."""
    steps = jnp.zeros(size, np.int32).at[ends].add(1, mode="drop", wrap_negative_indices=False)
    return jnp.cumsum(steps, dtype=np.int32)


def rows_of(compressed: CompressedRows) -> Array:
    """The row at each position; -1 for padding."""
    rows = owners(compressed.offsets[1:], compressed.sources.shape[0])
    return jnp.where(rows < compressed.offsets.shape[0] - 1, rows, PADDING)


def values_of(compressed: CompressedRows, values: Array) -> Array:
    """The value at each position, given that of each slot."""
    return values if compressed.slots is None else take_rows(values, compressed.slots)
