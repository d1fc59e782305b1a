"""A pooled lookup as one operation, so that a CPU reads its ids just once, and as they are.

It is defined by an spmm and a division. Those also run on every other platform, and give its
derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape, Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.dimensions import is_symbolic
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, all_in_range
from jsparse._core.mesh import explicit_mesh
from jsparse.kernels.pool.combiners import Combiner, divided, sum_dtype, totals_of
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.products.spmm import pool_natively
from jsparse.kernels.shared.backends import NATIVE_FLOATS
from jsparse.kernels.shared.kernel import Kernel


class Bags(NamedTuple):
    """Ids in the slots of a matrix, whose shape is `(bags, length)`. Each row of it is a bag."""

    ids: Array  # [slots]. A negative one is padding.
    # [slots, 2], or [slots, 1] with just the bags. None: the slots are the matrix's elements.
    coordinates: Array | None
    weights: Array | None  # [slots]

    def numbers(self, shape: Shape) -> Array:
        """Each slot's bag; -1 for padding."""
        if self.coordinates is None:
            own = jax.lax.broadcasted_iota(self.ids.dtype, shape, 0).ravel()
            return jnp.where(self.ids >= 0, own, PADDING)
        is_entry = all_in_range(self.coordinates, shape[: self.coordinates.shape[1]])
        return jnp.where(is_entry & (self.ids >= 0), self.coordinates[:, 0], PADDING)


# The combined rows, and unless they are sums, each bag's total of weights or of their squares.
Pooled = tuple[Array, Array | None]
PooledTypes = tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct | None]
# spmm on the table: from the weights, the pattern, and the result's height and dtype.
SumRows = Callable[[Array | None, Pattern, int, np.dtype], Array]


def can_pool(table: Array, bags: Bags, shape: Shape) -> bool:
    """Whether `pool_rows` takes these."""
    return table.dtype in NATIVE_FLOATS and fits_one_pass(table, bags, shape)


def fits_one_pass(table: Array, bags: Bags, shape: Shape) -> bool:
    has_one_dtype = bags.coordinates is None or bags.coordinates.dtype == bags.ids.dtype
    is_empty = 0 in (table.size, bags.ids.size, *shape)
    return has_one_dtype and not is_empty and not explicit_mesh(table, bags)


def pool_rows(table: Array, bags: Bags, shape: Shape, combiner: str) -> Array:
    """Each bag's combined rows, in `sum_dtype`. A too-large id reads as zero, and so counts."""
    require_countable(bags.ids.size)
    if bags.weights is not None:
        bags = bags._replace(weights=bags.weights.astype(accumulator_dtype(table.dtype)))
    return pool_kernel(table, bags, shape=shape, combiner=combiner)[0]


def pool_with(
    sum_rows: SumRows, dtype: np.dtype, bags: Bags, *, shape: Shape, combiner: str
) -> Pooled:
    """The definition, for a table of `dtype`."""
    numbers = bags.numbers(shape)
    sums = sum_rows(bags.weights, Pattern(numbers, bags.ids), shape[0], sum_dtype(dtype, combiner))
    if combiner == "sum":
        return sums, None
    totals = totals_of(sums, numbers, bags.weights, combiner)
    return divided(sums, totals, combiner), totals


def _in_steps(table: Array, bags: Bags, *, shape: Shape, combiner: str) -> Pooled:
    def sum_rows(weights: Array | None, pattern: Pattern, height: int, dtype: np.dtype) -> Array:
        return spmm(weights, table, pattern, height, dtype)

    return pool_with(sum_rows, table.dtype, bags, shape=shape, combiner=combiner)


def pooled_types(table: Shaped, bags: Bags, *, shape: Shape, combiner: str) -> PooledTypes:
    rows = jax.ShapeDtypeStruct((shape[0], *table.shape[1:]), sum_dtype(table.dtype, combiner))
    return rows, None if combiner == "sum" else rows.update(shape=shape[:1])


def _with_xla(platform: str, table: Array, bags: Bags, *, shape: Shape, combiner: str) -> Pooled:
    return _in_steps(table, bags, shape=shape, combiner=combiner)


def _natively(platform: str, table: Array, bags: Bags, *, shape: Shape, combiner: str) -> Pooled:
    if is_symbolic(shape[1]):
        return _in_steps(table, bags, shape=shape, combiner=combiner)
    types = pooled_types(table, bags, shape=shape, combiner=combiner)
    return pool_on_cpu(types, table, bags, shape, combiner, is_rounded=False)


def pool_on_cpu(
    types: PooledTypes, table: Array, bags: Bags, shape: Shape, combiner: str, **reading: Any
) -> Pooled:
    rows, totals = pool_natively(
        *types,
        (bags.coordinates, bags.ids, bags.weights, table),
        length=min(shape[1], 2**63 - 1),
        combiner=get_args(Combiner).index(combiner),
        **reading,
    )
    return rows, None if combiner == "sum" else totals


def _jvp(
    operands: tuple[Array, Bags], tangents: tuple[Array, Bags], *, shape: Shape, combiner: str
) -> tuple[Pooled, Pooled] | None:
    """The forward pass of training stays fused, unless the divisors have tangents too."""
    (table, bags), (of_table, of_bags) = operands, tangents
    if of_bags.weights is not None:
        return None
    rows, totals = pool_kernel(table, bags, shape=shape, combiner=combiner)
    pattern = Pattern(bags.numbers(shape), bags.ids)
    sums = spmm(bags.weights, of_table, pattern, shape[0], rows.dtype)
    if totals is None:
        return (rows, None), (sums, None)
    return (rows, totals), (divided(sums, totals, combiner), jnp.zeros_like(totals))


pool_kernel = Kernel(
    "pool", result_types=pooled_types, xla=_with_xla, native=_natively, platforms=("cpu",)
)
pool_kernel.define_derivative_as(_in_steps)
pool_kernel.define_special_derivative(_jvp)
pool_kernel.define_batching_as(_in_steps)
