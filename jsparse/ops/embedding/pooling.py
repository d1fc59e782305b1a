"""Combining rows into bags, for segment sums and pooled lookups alike."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.indexing import PADDING, accumulator_dtype, along_rows, float_dtype, in_range
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.ops.embedding.table import ArrayTable, Table

Combiner = Literal["sum", "mean", "sqrtn"]


def pool(
    table: Table, ids: Array, bags: Array, weights: Array | None, num_bags: int, combiner: str
) -> Array:
    """Combines `weights[k] * table[ids[k]]` into bag `bags[k]`.

    A negative id is padding. A too-large one reads as zero, and so counts towards a mean.
    """
    sums = table.sum_rows(ids, bags, weights, num_bags, _sum_dtype(table.dtype, combiner))
    if combiner == "sum":
        return sums
    counted = jnp.where(ids >= 0, bags, PADDING)
    return _divided(sums, counted, weights, combiner).astype(float_dtype(table.dtype))


def pool_all(
    rows: Array, bags: Array, weights: Array | None, num_bags: int, combiner: str
) -> Array:
    """Combines `weights[k] * rows[k]` into bag `bags[k]`."""
    dtype = _sum_dtype(rows.dtype, combiner)
    sums = ArrayTable(rows).sum_rows(None, bags, weights, num_bags, dtype)
    if combiner == "sum":
        return sums
    return _divided(sums, bags, weights, combiner).astype(float_dtype(rows.dtype))


def _sum_dtype(dtype: np.dtype, combiner: str) -> np.dtype:
    if combiner != "sum":
        return accumulator_dtype(float_dtype(dtype))
    return np.dtype(np.int32) if dtype == bool else dtype


def _divided(sums: Array, bags: Array, weights: Array | None, combiner: str) -> Array:
    """Each bag's sum over the total of its weights, or over the root of that of their squares."""
    num_bags, dtype = len(sums), sums.dtype
    if weights is None:
        terms = jnp.ones(len(bags), jnp.finfo(dtype).dtype)
    else:  # Padding may hold NaN, which the square's derivative would spread.
        terms = jnp.where(in_range(bags, num_bags), weights.astype(dtype), 0)
    totals = sum_by_row(terms if combiner == "mean" else terms * terms, bags, num_bags)
    is_zero = totals == 0
    totals = jnp.where(is_zero, 1, totals)
    divisors = (totals if combiner == "mean" else jnp.sqrt(totals)).astype(dtype)
    quotients = sums / along_rows(divisors, sums)
    return jnp.where(along_rows(is_zero, sums), 0, quotients)
