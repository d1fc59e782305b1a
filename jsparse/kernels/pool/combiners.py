"""How a bag's sum becomes its mean."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.dtypes import widened_dtype, working_dtype
from jsparse._core.indexing import along_rows, in_range
from jsparse.kernels.products.kernel import sum_by_row

Combiner = Literal["sum", "mean", "sqrtn"]  # In the order of `Combiner` in `pool.cc`.


def sum_dtype(dtype: np.dtype, combiner: str) -> np.dtype:
    """The dtype in which the sums of rows of `dtype` are wanted."""
    if combiner != "sum":
        return working_dtype(dtype)
    return widened_dtype(dtype)


def totals_of(sums: Array, bags: Array, weights: Array | None, combiner: str) -> Array:
    """Each bag's total of weights, or of their squares."""
    num_bags, dtype = sums.shape[0], sums.dtype
    if weights is None:
        terms = jnp.ones(bags.shape[0], jnp.finfo(dtype).dtype)
    else:  # Padding may hold NaN, which the square's derivative would spread.
        terms = jnp.where(in_range(bags, num_bags), weights.astype(dtype), 0)
    return sum_by_row(terms if combiner == "mean" else terms * terms, bags, num_bags)


def divided(sums: Array, totals: Array, combiner: str) -> Array:
    """Each bag's sum over its total, or over the root of that. A total of zero gives zeros."""
    is_zero = totals == 0
    totals = jnp.where(is_zero, 1, totals)
    divisors = (totals if combiner == "mean" else jnp.sqrt(totals)).astype(sums.dtype)
    quotients = sums / along_rows(divisors, sums)
    return jnp.where(along_rows(is_zero, sums), 0, quotients)
