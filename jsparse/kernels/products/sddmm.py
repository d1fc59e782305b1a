"""sddmm on each back end: `out[k] = dot(a[rows[k]], b[cols[k]])`, and zero for padding."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse._core.dependencies import kept_narrow
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import along_rows, read_rows
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks


def sddmm_with_xla(
    platform: str, a: Array, b: Array, pattern: Pattern, has_heads: bool = False
) -> Array:
    """If it `has_heads`, the second axis of `a` and `b` is kept."""
    out = jnp.zeros((pattern.capacity, *b.shape[1 : 1 + has_heads]), accumulator_dtype(b.dtype))
    if 0 in (pattern.capacity, a.size, b.size):
        return out

    def fill_chunk(out: Array, chunk: Chunk) -> Array:
        rows, cols, is_entry = pattern.in_chunk(chunk, a.shape[0], b.shape[0])
        left, right = read_rows(*kept_narrow(a, rows)), read_rows(*kept_narrow(b, cols))
        products = left.astype(out.dtype) * right.astype(out.dtype)
        dots = products.sum(axis=tuple(range(out.ndim, b.ndim)), dtype=out.dtype)
        dots = jnp.where(along_rows(is_entry, dots), dots, 0)
        return lax.dynamic_update_slice_in_dim(out, dots, chunk.start, 0)

    length = chunk_length(platform, pattern.capacity, math.prod(b.shape[1:]))
    return fold_chunks(fill_chunk, out, pattern.capacity, length)


def sddmm_natively(platform: str, a: Array, b: Array, pattern: Pattern) -> Array:
    is_supported = a.dtype in NATIVE_FLOATS and b.dtype in NATIVE_FLOATS
    if not is_supported or 0 in (pattern.capacity, a.size, b.size):
        return sddmm_with_xla(platform, a, b, pattern)
    if a.dtype.itemsize < b.dtype.itemsize:
        a, b, pattern = b, a, pattern.transposed()
    # The kernel reads the index dtype from `rows`, even when that is left out.
    rows = pattern.spelled_out()[0][:0] if pattern.rows is None else pattern.rows
    out = jax.ShapeDtypeStruct((pattern.capacity,), accumulator_dtype(b.dtype))
    return call_native(platform, "sddmm", [out], a, b, rows, pattern.cols)[0]
