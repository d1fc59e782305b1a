"""Dense sums of entries over some axes. The CPU kernel reads each slot just once."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape, Shaped
from jsparse._core.dimensions import is_symbolic
from jsparse._core.dtypes import accumulator_dtype
from jsparse._core.indexing import PADDING, all_in_range, flatten_coordinates
from jsparse.kernels.group.kernel import MOST_NATIVE_COLUMNS, native_bounds
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.kernels.products.spmm import THREAD_GAP
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.kernel import Kernel

_MOST_CHUNKS = 8
_SHORTEST_CHUNK = 2**15


def axis_sums(
    keys: Array, values: Array, bounds: Shape, kept: tuple[int, ...], offsets: Array | None = None
) -> tuple[Array, Array]:
    """The flat sums over all axes but the `kept` ones, and which of the sums have any terms.

    If the terms of each sum are neighbours, `offsets` may say where they start, and the last ends.
    """
    return _kernel(keys, values, offsets, bounds=bounds, kept=kept)


def _result_types(
    keys: Shaped, values: Shaped, offsets: Shaped | None, *, bounds: Shape, kept: tuple[int, ...]
) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    shape = (math.prod(bounds[axis] for axis in kept),)
    return jax.ShapeDtypeStruct(shape, values.dtype), jax.ShapeDtypeStruct(shape, bool)


def _by_rows(
    keys: Array, values: Array, offsets: Array | None, *, bounds: Shape, kept: tuple[int, ...]
) -> tuple[Array, Array]:
    shape = tuple(bounds[axis] for axis in kept)
    places = flatten_coordinates(keys[:, np.array(kept, int)], shape)
    places, size = jnp.where(all_in_range(keys, bounds), places, PADDING), math.prod(shape)
    has_terms = sum_by_row(jnp.ones(keys.shape[0], np.float32), places, size) > 0
    if size != 1:
        return sum_by_row(values, places, size), has_terms
    # XLA adds in a tree, which rounds less than one long chain.
    terms = jnp.where(places == 0, values, 0).astype(accumulator_dtype(values.dtype))
    return terms.sum(keepdims=True).astype(values.dtype), has_terms


def _with_xla(
    platform: str, keys: Array, values: Array, offsets: Array | None, **params: tuple[int, ...]
) -> tuple[Array, Array]:
    return _by_rows(keys, values, offsets, **params)


def _natively(
    platform: str,
    keys: Array,
    values: Array,
    offsets: Array | None,
    *,
    bounds: Shape,
    kept: tuple[int, ...],
) -> tuple[Array, Array]:
    sums, has_terms = _result_types(keys, values, offsets, bounds=bounds, kept=kept)
    is_supported = values.dtype in NATIVE_FLOATS and len(bounds) <= MOST_NATIVE_COLUMNS
    wide = accumulator_dtype(values.dtype)
    if is_supported and offsets is not None and 0 not in (sums.size, keys.shape[0]):
        (totals,) = call_native(platform, "run_sums", [sums.update(dtype=wide)], offsets, values)
        return totals.astype(values.dtype), offsets[1:] > offsets[:-1]
    if is_symbolic(*bounds, *keys.shape) or not (is_supported and 1 < sums.size <= keys.shape[0]):
        return _by_rows(keys, values, offsets, bounds=bounds, kept=kept)
    # The number of copies depends on shapes alone, so the sums' order does not depend on threads.
    affordable = keys.shape[0] // max(2 * sums.size, _SHORTEST_CHUNK)
    chunks = 2 ** int(math.log2(max(1, min(_MOST_CHUNKS, affordable))))
    results = [
        sums.update(dtype=wide),
        has_terms,
        jax.ShapeDtypeStruct((chunks, sums.size + THREAD_GAP), wide),
    ]
    strides = np.zeros(len(bounds), np.int64)
    strides[list(kept)] = [math.prod(bounds[k] for k in kept if k > axis) for axis in kept]
    limits = np.array(native_bounds(bounds, keys.dtype), np.int64)
    totals, is_used, _ = call_native(
        platform, "axis_sums", results, keys, values, bounds=limits, strides=strides
    )
    return totals.astype(values.dtype), is_used


_kernel = Kernel(
    "axis_sums", result_types=_result_types, xla=_with_xla, native=_natively, platforms=("cpu",)
)
_kernel.define_derivative_as(_by_rows)
_kernel.define_batching_as(_by_rows)
