"""spmm on each back end: `out[rows[k]] += weights[k] * x[cols[k]]`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import DTypeLike
from jsparse._core.dependencies import kept_narrow
from jsparse._core.dimensions import ceil_div, exceeds, is_symbolic
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, along_rows, in_range, read_rows, take_rows
from jsparse.kernels.compress.kernel import CompressedRows, compress_natively
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks

# The native kernels sum a row with more entries than this in pieces. So says `row_tasks.h`.
LONG_ROW = 1024
# Unused numbers between the sums of two threads, which must not share a cache line.
THREAD_GAP = 48
_WIDEST_NARROW = 4


def spmm_with_xla(
    platform: str,
    weights: Array | None,
    x: Array,
    pattern: Pattern,
    *,
    num_rows: int,
    dtype: DTypeLike,
    is_rounded: bool,
    **_: object,
) -> Array:
    out = jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), accumulator_dtype(x.dtype))
    if 0 in (pattern.capacity, num_rows, x.size):
        return jnp.zeros(out.shape, dtype)
    if pattern.rows is None:
        return _gather(weights, x, pattern.spelled_out()[1], is_rounded).astype(dtype)

    def read(chunk: Chunk, cols: Array) -> Array:
        terms = chunk.of(x) if pattern.cols is None else read_rows(*kept_narrow(x, cols))
        return _rounded(terms) if is_rounded else terms.astype(out.dtype)

    return sum_in_chunks(platform, weights, read, pattern, x.shape[0], out).astype(dtype)


def sum_in_chunks(
    platform: str,
    weights: Array | None,
    read: Callable[[Chunk, Array], Array],
    pattern: Pattern,
    num_cols: int,
    result: jax.ShapeDtypeStruct,
) -> Array:
    """spmm on the rows that `read(chunk, cols)` gives."""

    def add_chunk(out: Array, chunk: Chunk) -> Array:
        rows, cols, is_entry = pattern.in_chunk(chunk, result.shape[0], num_cols)
        terms = read(chunk, cols)
        if weights is not None:
            terms = terms * along_rows(chunk.of(weights), terms)
        rows = jnp.where(is_entry & chunk.wanted, rows, PADDING)
        return out.at[rows].add(terms, mode="drop", wrap_negative_indices=False)

    length = chunk_length(platform, pattern.capacity, math.prod(result.shape[1:]))
    return fold_chunks(add_chunk, jnp.zeros(result.shape, result.dtype), pattern.capacity, length)


def _rounded(rows: Array) -> Array:
    """To bfloat16. XLA may drop a cast there and back, but not this."""
    return lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=7)


def _gather(weights: Array | None, x: Array, cols: Array, is_rounded: bool) -> Array:
    rows = take_rows(*kept_narrow(x, cols))
    rows = _rounded(rows) if is_rounded else rows
    if weights is None:
        return rows
    weights = jnp.where(in_range(cols, x.shape[0]), weights, 0)
    return rows.astype(weights.dtype) * along_rows(weights, rows)


def spmm_natively(
    platform: str,
    weights: Array | None,
    x: Array,
    pattern: Pattern,
    *,
    num_rows: int,
    dtype: DTypeLike,
    is_rounded: bool,
    **_: object,
) -> Array:
    is_supported = x.dtype in NATIVE_FLOATS and dtype in NATIVE_FLOATS
    is_gather = pattern.rows is None and pattern.by_row is None
    if not is_supported or is_gather or 0 in (pattern.capacity, num_rows, x.size):
        return spmm_with_xla(
            platform, weights, x, pattern, num_rows=num_rows, dtype=dtype, is_rounded=is_rounded
        )
    is_narrow = exceeds(_WIDEST_NARROW + 1, math.prod(x.shape[1:]))
    if is_rounded and (platform != "cpu" or is_narrow):  # These kernels cannot round.
        terms = take_rows(x, pattern.spelled_out()[1]).astype(jnp.bfloat16)
        x, pattern, is_rounded = terms, pattern.on_gathered_rows(x.shape[0]), False
    compressed = pattern.by_row
    if compressed is None and platform == "cpu" and is_narrow:
        return _scatter_narrow(weights, x, pattern, num_rows).astype(dtype)
    out = jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), dtype)
    if compressed is None:
        rows, cols = pattern.spelled_out()
        if platform == "cpu":
            return pool_natively(out, None, (rows, cols, weights, x), is_rounded=is_rounded)[0]
        compressed = compress_natively(platform, rows, cols, num_rows=num_rows, num_cols=x.shape[0])
    long_row, partials = plan_long_rows(platform, pattern.capacity, x)
    options: dict[str, Any] = {"piece_length": long_row}
    if platform == "cpu":
        weights, options["is_rounded"] = weights_in_order(weights, compressed), is_rounded
        compressed = compressed._replace(slots=None)
    return call_native(platform, "spmm", [partials, out], *compressed, weights, x, **options)[1]


def weights_in_order(weights: Array | None, compressed: CompressedRows) -> Array | None:
    """The weight at each position, which is how the CPU's kernels take them.

    Fetching them among the rows of `x` takes several times as long. And XLA does this just once for
    all products with one matrix.
    """
    if weights is None or compressed.slots is None:
        return weights
    return read_rows(weights, compressed.slots)


def pool_natively(
    out: jax.ShapeDtypeStruct,
    totals: jax.ShapeDtypeStruct | None,
    operands: tuple[Array | None, Array, Array | None, Array],
    length: int = 0,
    combiner: int = 0,
    **reading: Any,
) -> Sequence[Array]:
    """The CPU's sums straight from coordinates, ids, weights and `x`; see `pool.cc`.

    `x` is read either as floats, with `is_rounded`, or as quantised rows of some `bits`.
    """
    results = [out, jax.ShapeDtypeStruct((0,), np.float32) if totals is None else totals]
    numbers: dict[str, Any] = {"length": np.int64(length), "combiner": np.int64(combiner)}
    kernel = "pool_quantized" if "bits" in reading else "pool"
    return call_native("cpu", kernel, results, *operands, **numbers, **reading)


def plan_long_rows(platform: str, slots: int, x: Array) -> tuple[np.int64, jax.ShapeDtypeStruct]:
    """The length of the pieces of long rows, and room for their sums; see `row_sums.h`."""
    length = LONG_ROW
    if platform == "cuda":  # A GPU needs thousands of pieces to be busy, and waits for the longest.
        length = 256 if exceeds(slots, 2**22 - 1) else 128 if exceeds(slots, 2**20 - 1) else 64
    shape = (2 * ceil_div(slots, length), math.prod(x.shape[1:]))
    return np.int64(length), jax.ShapeDtypeStruct(shape, accumulator_dtype(x.dtype))


def _scatter_narrow(weights: Array | None, x: Array, pattern: Pattern, num_rows: int) -> Array:
    out = jax.ShapeDtypeStruct((num_rows, *x.shape[1:]), accumulator_dtype(x.dtype))
    # Copies of the result must be cheap beside the entries. Their number depends on shapes alone,
    # so the order of the sums does not depend on the number of threads.
    slots = pattern.capacity
    slots, affordable = (0, 0) if is_symbolic(slots, out.size) else (slots, slots // (2 * out.size))
    chunks = 2 ** int(math.log2(max(1, min(8, affordable, slots // 2**15))))
    per_chunk = 4 if affordable >= 4 * chunks and out.size <= 2**12 else 1
    copies = (chunks, per_chunk, out.size + THREAD_GAP if chunks * per_chunk > 1 else 0)
    results = [out, jax.ShapeDtypeStruct(copies, out.dtype)]
    return call_native("cpu", "spmm_narrow", results, weights, x, pattern.rows, pattern.cols)[0]
