"""`kernels/pool` for quantised rows, each of which is decoded only as it is added to its bag."""

import jax
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape, Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.dimensions import is_symbolic
from jsparse._core.indexing import read_rows
from jsparse.kernels.pool.kernel import (
    Bags,
    Pooled,
    PooledTypes,
    pool_on_cpu,
    pool_with,
    pooled_types,
)
from jsparse.kernels.products.kernel import gather_rows, spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.products.spmm import sum_in_chunks
from jsparse.kernels.quantized.layout import Layout
from jsparse.kernels.shared.kernel import Kernel

_FLOAT32 = np.dtype(np.float32)


def pool_quantized(packed: Array, layout: Layout, bags: Bags, shape: Shape, combiner: str) -> Array:
    """Like `pool_rows`, in float32."""
    require_countable(bags.ids.size)
    if bags.weights is not None:
        bags = bags._replace(weights=bags.weights.astype(np.float32))
    return _kernel(packed, bags, layout=layout, shape=shape, combiner=combiner)[0]


def _in_steps(packed: Array, bags: Bags, *, layout: Layout, shape: Shape, combiner: str) -> Pooled:
    def sum_rows(weights: Array | None, pattern: Pattern, height: int, _: np.dtype) -> Array:
        rows = layout.decode(gather_rows(packed, bags.ids))
        return spmm(weights, rows, pattern.on_gathered_rows(packed.shape[0]), height)

    return pool_with(sum_rows, _FLOAT32, bags, shape=shape, combiner=combiner)


def _result_types(
    packed: Shaped, bags: Bags, *, layout: Layout, shape: Shape, combiner: str
) -> PooledTypes:
    table = jax.ShapeDtypeStruct((packed.shape[0], *layout.row_shape), np.float32)
    return pooled_types(table, bags, shape=shape, combiner=combiner)


def _with_xla(
    platform: str, packed: Array, bags: Bags, *, layout: Layout, shape: Shape, combiner: str
) -> Pooled:
    def sum_rows(weights: Array | None, pattern: Pattern, height: int, _: np.dtype) -> Array:
        out = jax.ShapeDtypeStruct((height, *layout.row_shape), np.float32)
        return sum_in_chunks(
            platform,
            weights,
            lambda chunk, ids: layout.decode(read_rows(packed, ids)),
            pattern,
            packed.shape[0],
            out,
        )

    return pool_with(sum_rows, _FLOAT32, bags, shape=shape, combiner=combiner)


def _natively(
    platform: str, packed: Array, bags: Bags, *, layout: Layout, shape: Shape, combiner: str
) -> Pooled:
    if platform != "cpu" or is_symbolic(shape[1]):
        return _in_steps(packed, bags, layout=layout, shape=shape, combiner=combiner)
    types = _result_types(packed, bags, layout=layout, shape=shape, combiner=combiner)
    return pool_on_cpu(types, packed, bags, shape, combiner, bits=np.int64(layout.bits))


_kernel = Kernel("pool_quantized", result_types=_result_types, xla=_with_xla, native=_natively)
_kernel.define_derivative_as(_in_steps)
_kernel.define_batching_as(_in_steps)
