"""Combining rows into bags, for segment sums and pooled lookups alike."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.dtypes import float_dtype, is_narrow_integer
from jsparse._core.indexing import PADDING
from jsparse.kernels.pool.combiners import divided, sum_dtype, totals_of
from jsparse.kernels.pool.kernel import Bags, can_pool, pool_rows
from jsparse.ops.embedding.table import ArrayTable, EncodedTable, Table


def pool_in_one_pass(table: Table, bags: Bags, shape: Shape, combiner: str) -> Array | None:
    """Each row of a matrix of ids combined; or None, unless a kernel can read the table itself."""
    if isinstance(table, EncodedTable):
        return table._pool(bags, shape, combiner)
    if type(table) is not ArrayTable or not can_pool(table.array, bags, shape):
        return None
    return pool_rows(table.array, bags, shape, combiner).astype(table.dtype)


def pool(
    table: Table, ids: Array, bags: Array, weights: Array | None, num_bags: int, combiner: str
) -> Array:
    """Combines `weights[k] * table[ids[k]]` into bag `bags[k]`.

    A negative id is padding. A too-large one reads as zero, and so counts towards a mean.
    """
    if combiner != "sum":  # spmm alone is one pass.
        pooled = pool_in_one_pass(table, Bags(ids, bags[:, None], weights), (num_bags, 1), combiner)
        if pooled is not None:
            return pooled
    dtype = _weighted_sum_dtype(table.dtype, weights, combiner)
    sums = table.sum_rows(ids, bags, weights, num_bags, dtype)
    if combiner == "sum":
        return sums
    totals = totals_of(sums, jnp.where(ids >= 0, bags, PADDING), weights, combiner)
    return divided(sums, totals, combiner).astype(float_dtype(table.dtype))


def pool_all(
    rows: Array, bags: Array, weights: Array | None, num_bags: int, combiner: str
) -> Array:
    """Combines `weights[k] * rows[k]` into bag `bags[k]`."""
    sums = ArrayTable(rows).sum_rows(None, bags, weights, num_bags, sum_dtype(rows.dtype, combiner))
    if combiner == "sum":
        return sums
    totals = totals_of(sums, bags, weights, combiner)
    return divided(sums, totals, combiner).astype(float_dtype(rows.dtype))


def _weighted_sum_dtype(dtype: np.dtype, weights: Array | None, combiner: str) -> np.dtype:
    """Signed weights make the sums of narrow unsigned rows signed."""
    is_signed = weights is not None and jnp.issubdtype(weights.dtype, jnp.signedinteger)
    return sum_dtype(
        np.dtype(np.int8) if is_signed and is_narrow_integer(dtype) else dtype, combiner
    )
