"""The largest or smallest of each row's messages, `weights[k] * x[cols[k]]`, column by column.

For a derivative the kernel also marks the messages that won, which takes a bit for each of their
numbers. Nothing else of the messages is kept.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.indexing import PADDING, read_rows
from jsparse.kernels.extremes.marks import marks_type, packed
from jsparse.kernels.extremes.ties import mean_of_ties
from jsparse.kernels.products.message_kernel import MessageKernel, rows_on_cpu
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.chunks import Chunk, chunk_length, fold_chunks


def row_extremes(
    weights: Array, x: Array, pattern: Pattern, num_rows: int, is_largest: bool
) -> Array:
    """`[num_rows, width]`, for a matrix `x` of the weights' dtype. An empty row gives zeros."""
    require_countable(pattern.capacity)
    shape = {"num_rows": num_rows, "num_cols": x.shape[0]}
    return _kernel(weights, x, pattern, is_largest=is_largest, has_marks=False, **shape)[0]


def _result_types(
    weights: Shaped, x: Shaped, pattern: Pattern, *, has_marks: bool, num_rows: int, **_: Any
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    marks = marks_type(pattern.capacity, x.shape[1] if has_marks else 0)
    return jax.ShapeDtypeStruct((num_rows, x.shape[1]), x.dtype), marks


def _with_xla(
    platform: str,
    weights: Array,
    x: Array,
    pattern: Pattern,
    *,
    is_largest: bool,
    has_marks: bool,
    num_rows: int,
    num_cols: int,
) -> tuple[Array, Array]:
    types = _result_types(weights, x, pattern, has_marks=has_marks, num_rows=num_rows)
    zeros, marks = map(jnp.zeros_like, types)
    if 0 in (pattern.capacity, zeros.size, num_cols):
        return zeros, marks
    length = chunk_length(platform, pattern.capacity, x.shape[1])

    def messages_in(chunk: Chunk) -> tuple[Array, Array]:
        rows, cols, is_entry = pattern.in_chunk(chunk, num_rows, num_cols)
        return jnp.where(is_entry, rows, PADDING), chunk.of(weights)[:, None] * read_rows(x, cols)

    def reduce_chunk(carry: tuple[Array, Array], chunk: Chunk) -> tuple[Array, Array]:
        rows, messages = messages_in(chunk)
        options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
        at, is_filled = carry[0].at[rows], carry[1].at[rows].set(True, **options)
        return (at.max if is_largest else at.min)(messages, **options), is_filled

    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    limits = (math.inf, -math.inf) if is_float else (np.iinfo(x.dtype).max, np.iinfo(x.dtype).min)
    start = jnp.full_like(zeros, limits[is_largest]), jnp.zeros(num_rows, bool)
    extremes, is_filled = fold_chunks(reduce_chunk, start, pattern.capacity, length)
    extremes = jnp.where(is_filled[:, None], extremes, zeros)

    def mark_chunk(marks: Array, chunk: Chunk) -> Array:
        rows, messages = messages_in(chunk)
        has_won = (rows[:, None] >= 0) & (messages == read_rows(extremes, rows))
        return lax.dynamic_update_slice_in_dim(marks, packed(has_won), chunk.start, 0)

    if has_marks:
        marks = fold_chunks(mark_chunk, marks, pattern.capacity, length)
    return extremes, marks


def _natively(
    platform: str,
    weights: Array,
    x: Array,
    pattern: Pattern,
    *,
    is_largest: bool,
    has_marks: bool,
    **shape: int,
) -> PyTree:
    results = _result_types(weights, x, pattern, has_marks=has_marks, **shape)
    operands = (*rows_on_cpu(pattern, **shape), weights, x)
    return call_native(platform, "extremes", results, *operands, is_largest=is_largest)


def _jvp(
    operands: PyTree, tangents: PyTree, *, is_largest: bool, has_marks: bool, **shape: int
) -> tuple[PyTree, PyTree]:
    (weights, x, pattern), (of_weights, of_x, _) = operands, tangents
    extremes, marks = _kernel(*operands, is_largest=is_largest, has_marks=True, **shape)
    terms = [
        mean_of_ties(first, second, marks, pattern, **shape)
        for first, second in ((of_weights, x), (weights, of_x))
        if first is not None and second is not None
    ]
    marks = marks if has_marks else marks[:, :0]
    tangent = functools.reduce(lax.add, terms)
    return (extremes, marks), (tangent, np.zeros(marks.shape, jax.dtypes.float0))


_kernel = MessageKernel("extremes", result_types=_result_types, xla=_with_xla, native=_natively)
_kernel.define_special_derivative(_jvp)
