"""Reduces the messages `weights[k] * x[cols[k]]` of each row, for products and for attention."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, vmap

from jsparse._core.dimensions import exceeds
from jsparse._core.dtypes import accumulator_dtype, float_dtype, summable_as
from jsparse._core.indexing import along_rows, in_range
from jsparse.kernels.extremes.kernel import row_extremes
from jsparse.kernels.products.heads import sddmm_by_head, spmm_by_head
from jsparse.kernels.products.kernel import gather_rows, sddmm, spmm, sum_by_row
from jsparse.kernels.products.pattern import Pattern

Reduction = Literal["sum", "mean", "max", "min"]


def reduce_messages(
    weights: Array, x: Array, pattern: Pattern, num_rows: int, dtype: np.dtype, reduce: Reduction
) -> Array:
    """`[num_rows, *x.shape[1:]]`, from weights that are `[slots]`, or `[slots, x.shape[1]]`.

    `dtype` is that of the sums. A mean of integers is a float.
    """
    if reduce == "mean":
        dtype = float_dtype(dtype)
        sums = reduce_messages(weights, x, pattern, num_rows, accumulator_dtype(dtype), "sum")
        counts = jnp.maximum(_count_entries(pattern, num_rows, x.shape[0]), 1)
        return (sums / along_rows(counts.astype(sums.dtype), sums)).astype(dtype)
    if reduce == "sum" and weights.shape[1:] in ((), (1,)):
        return spmm(weights.ravel(), summable_as(x, dtype), pattern, num_rows, dtype)
    shape, wide = (num_rows, *x.shape[1:]), accumulator_dtype(dtype)
    x, pattern = _rows_that_are_read(x, pattern.with_one_dtype(), num_rows)
    x = x.reshape(*x.shape[: weights.ndim], math.prod(x.shape[weights.ndim :]))
    weights, x = weights.astype(wide), x.astype(wide)

    def extremes(weights: Array, x: Array) -> Array:
        return row_extremes(weights, x, pattern, num_rows, reduce == "max")

    if reduce == "sum":
        out = spmm_by_head(weights, x, pattern, num_rows)
    else:
        out = (extremes if weights.ndim == 1 else vmap(extremes, 1, 1))(weights, x)
    return out.reshape(shape).astype(dtype)


def dots_by_head(a: Array, b: Array, pattern: Pattern, dtype: np.dtype) -> Array:
    """`[slots, heads]`: the products of `a[rows[k], h]` and `b[cols[k], h]`; zero for padding."""
    if a.shape[1] == 1:
        return sddmm(summable_as(a, dtype), summable_as(b, dtype), pattern)[:, None].astype(dtype)
    a, transposed = _rows_that_are_read(a, pattern.transposed(), b.shape[0])
    b, pattern = _rows_that_are_read(b, transposed.transposed(), a.shape[0])
    wide = accumulator_dtype(dtype)
    return sddmm_by_head(a.astype(wide), b.astype(wide), pattern).astype(dtype)


def _count_entries(pattern: Pattern, num_rows: int, num_cols: int) -> Array:
    if pattern.by_row is not None:
        return jnp.diff(pattern.by_row.offsets)
    rows, cols = pattern.spelled_out()
    return sum_by_row(in_range(cols, num_cols).astype(np.int32), rows, num_rows)


def _rows_that_are_read(x: Array, pattern: Pattern, num_rows: int) -> tuple[Array, Pattern]:
    """Gathers the rows of a table that is far larger than the messages.

    The table is then never converted, and `jsparse.grad` gives it a sparse gradient.
    """
    if not exceeds(x.shape[0], 2 * pattern.capacity):
        return x, pattern
    rows, cols = pattern.of_entries(num_rows, x.shape[0])
    return gather_rows(x, cols), Pattern(*Pattern(rows, None).spelled_out())
