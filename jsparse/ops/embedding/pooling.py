"""Combining rows into bags, for segment sums and pooled lookups alike."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.indexing import PADDING, accumulator_dtype, along_rows, float_dtype, in_range
from jsparse.kernels.products.kernel import spmm, sum_by_row
from jsparse.kernels.products.pattern import Pattern

Combiner = Literal["sum", "mean", "sqrtn"]


def pool(
    table: Array,
    ids: Array | None,
    bags: Array,
    weights: Array | None,
    num_bags: int,
    combiner: str,
) -> Array:
    """Combines `weights[k] * table[ids[k]]` into bag `bags[k]`. `ids` of None reads row k.

    A negative id is padding. A too-large one reads as zero, and so counts towards a mean.
    """
    if combiner != "sum":
        table = table.astype(float_dtype(table.dtype))
    elif table.dtype == bool:
        table = table.astype(np.int32)
    if combiner == "sum":
        return spmm(weights, table, Pattern(bags, ids), num_bags)
    dtype = accumulator_dtype(table.dtype)
    sums = spmm(weights, table, Pattern(bags, ids), num_bags, dtype)
    counted = bags if ids is None else jnp.where(ids >= 0, bags, PADDING)
    if weights is None:
        terms = jnp.ones(len(bags), jnp.finfo(dtype).dtype)
    else:  # Padding may hold NaN, which the square's derivative would spread.
        terms = jnp.where(in_range(counted, num_bags), weights.astype(dtype), 0)
    totals = sum_by_row(terms if combiner == "mean" else terms * terms, counted, num_bags)
    is_zero = totals == 0
    totals = jnp.where(is_zero, 1, totals)
    divisors = (totals if combiner == "mean" else jnp.sqrt(totals)).astype(dtype)
    quotients = sums / along_rows(divisors, sums)
    return jnp.where(along_rows(is_zero, sums), 0, quotients).astype(table.dtype)
