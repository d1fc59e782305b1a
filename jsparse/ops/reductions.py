"""Reductions over the axes of a tensor, and the softmax along its last."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.indexing import PADDING, accumulator_dtype, flatten_coordinates, take_rows
from jsparse.kernels import group, sum_by_row
from jsparse.kernels.group import MOST_SLOTS
from jsparse.ops.capacity import compact, fit
from jsparse.ops.checks import as_axes, require_rank, require_real, require_sparse
from jsparse.ops.dense import to_dense
from jsparse.ops.elementwise import astype
from jsparse.ops.failures import OnError
from jsparse.ops.ordering import sum_duplicates, sum_in_place
from jsparse.ops.segments import segment_extreme, segment_softmax
from jsparse.ops.slots import all_coordinates
from jsparse.tensor import SparseTensor


def reduce_sum(
    sp_input: SparseTensor,
    axis: Any = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> Any:
    """Sums over some axes. Booleans are counted.

    Args:
        sp_input: A tensor.
        axis: An axis or several, negative ones too. None means all, and an empty list none.
        keepdims: Keeps the reduced axes, with length one.
        output_is_sparse: Returns a coalesced `SparseTensor`, with an entry for each slice that has
            any, in place of a dense array.
        capacity: A sparse result's number of slots. By default it is exact, and under `jit` the
            smaller of the input's capacity and the result's size.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Example:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2], [2, 1]], [1.0, 2.0, 4.0], (3, 3))
        >>> print(jsparse.reduce_sum(a, axis=1))
        [3. 0. 4.]
    """
    return _reduce("sum", sp_input, axis, keepdims, output_is_sparse, capacity, on_error)


def reduce_max(
    sp_input: SparseTensor,
    axis: Any = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> Any:
    """The largest entry over some axes. For the arguments, see `reduce_sum`.

    As in TensorFlow, implicit zeros do not count, and a slice without entries gives zero. Ties
    share the gradient equally.

    Example:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2]], [-3.0, -1.0], (2, 3))
        >>> print(jsparse.reduce_max(a, axis=1))
        [-1.  0.]
    """
    return _reduce("max", sp_input, axis, keepdims, output_is_sparse, capacity, on_error)


def reduce_min(
    sp_input: SparseTensor,
    axis: Any = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> Any:
    """The smallest entry over some axes. See `reduce_max`.

    Example:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2]], [3.0, 1.0], (2, 3))
        >>> print(jsparse.reduce_min(a, axis=1))
        [1. 0.]
    """
    return _reduce("min", sp_input, axis, keepdims, output_is_sparse, capacity, on_error)


def reduce_sum_sparse(
    sp_input: SparseTensor,
    reduction_axes: Any = None,
    keep_dims: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """`reduce_sum` with a sparse result, except that an empty list of axes also means all.

    Example:
        >>> a = jsparse.SparseTensor([[0, 0], [2, 1]], [1.0, 4.0], (3, 3))
        >>> jsparse.reduce_sum_sparse(a, [], keep_dims=True)
        SparseTensor(float32[1, 1], capacity=1, {(0, 0): 5.0})
    """
    axes = _all_if_empty(sp_input, reduction_axes)
    return _reduce("sum", sp_input, axes, keep_dims, True, capacity, on_error)


def reduce_max_sparse(
    sp_input: SparseTensor,
    reduction_axes: Any = None,
    keep_dims: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """`reduce_max` with a sparse result, except that an empty list of axes also means all.

    Example:
        >>> a = jsparse.SparseTensor([[0, 0], [2, 1]], [1.0, 4.0], (3, 3))
        >>> jsparse.reduce_max_sparse(a, 1)
        SparseTensor(float32[3], capacity=2, {(0,): 1.0, (2,): 4.0})
    """
    axes = _all_if_empty(sp_input, reduction_axes)
    return _reduce("max", sp_input, axes, keep_dims, True, capacity, on_error)


def _all_if_empty(tensor: SparseTensor, axes: Any) -> tuple[int, ...] | None:
    rank = require_sparse(tensor, "sp_input").ndim
    return None if axes is None else as_axes(axes, rank, "reduction_axes") or None


def _reduce(
    kind: str,
    tensor: SparseTensor,
    axis: Any,
    keepdims: bool | None,
    is_sparse: bool,
    capacity: int | None,
    on_error: OnError,
) -> Any:
    rank = require_sparse(tensor, "sp_input").ndim
    if kind != "sum":
        require_real(tensor, "sp_input")
    axes = tuple(range(rank)) if axis is None else as_axes(axis, rank)
    if not is_sparse:
        return _to_array(tensor, kind, axes, bool(keepdims))
    result, count = _to_tensor(tensor, kind, axes, bool(keepdims))
    return fit(result, count, capacity, on_error, tensor.capacity)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _to_array(tensor: SparseTensor, kind: str, axes: tuple[int, ...], keepdims: bool) -> Array:
    values, indices, shape = _terms(tensor, kind, axes, keepdims)
    if math.prod(shape) > MOST_SLOTS:
        return to_dense(_to_tensor(tensor, kind, axes, keepdims)[0])
    positions = flatten_coordinates(indices, (1, *shape))
    return _combine(kind, values, positions, math.prod(shape)).reshape(shape)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _to_tensor(
    tensor: SparseTensor, kind: str, axes: tuple[int, ...], keepdims: bool
) -> tuple[SparseTensor, Array]:
    values, indices, shape = _terms(tensor, kind, axes, keepdims)
    size = math.prod(shape)
    if size <= tensor.capacity:  # A dense result is then no larger, and needs no sort.
        positions = flatten_coordinates(indices, (1, *shape))
        has_terms = sum_by_row(jnp.ones(len(values), np.float32), positions, size) > 0
        coordinates = all_coordinates(shape).astype(indices.dtype)
        dense = _combine(kind, values, positions, size)
        return compact(SparseTensor._unchecked(coordinates, dense, shape), has_terms)
    groups = group(indices, (1, *shape))
    reduced = _combine(kind, take_rows(values, groups.order), groups.numbers, len(values))
    return SparseTensor._unchecked(groups.distinct_keys()[:, 1:], reduced, shape), groups.size


def _terms(
    tensor: SparseTensor, kind: str, axes: tuple[int, ...], keepdims: bool
) -> tuple[Array, Array, tuple[int, ...]]:
    """The values to reduce, their coordinates in the result, and its shape.

    The coordinates have a leading 0, or -1 for padding, which rank 0 could not mark otherwise.
    """
    if kind == "sum":
        tensor = astype(tensor, np.int32) if tensor.dtype == bool else tensor
        is_term = tensor.entry_mask()
    else:
        tensor, count = sum_duplicates(tensor)
        is_term = jnp.arange(tensor.capacity, dtype=np.int32) < count
    leading = jnp.where(is_term, 0, PADDING).astype(tensor.indices.dtype)
    kept = [axis for axis in range(tensor.ndim) if keepdims or axis not in axes]
    columns = [leading if axis in axes else tensor.indices[:, axis] for axis in kept]
    shape = tuple(1 if axis in axes else tensor.shape[axis] for axis in kept)
    return tensor.values, jnp.stack([leading, *columns], axis=1), shape


def _combine(kind: str, values: Array, ids: Array, count: int) -> Array:
    if kind != "sum":
        return segment_extreme(values, ids, count, kind == "max", 0)
    if count == 1:  # XLA adds in a tree, which rounds less than one long chain.
        terms = jnp.where(ids == 0, values, 0)
        return terms.sum(dtype=accumulator_dtype(values.dtype), keepdims=True).astype(values.dtype)
    return sum_by_row(values, ids, count)


def softmax(sp_input: SparseTensor) -> SparseTensor:
    """The softmax over the entries along the last axis. Implicit zeros take no part.

    The slots stay, and a prepared matrix stays prepared. Duplicates are summed first, into the
    first of their slots.

    Example:
        >>> jsparse.softmax(jsparse.SparseTensor([[0, 0], [0, 2]], [7.0, 7.0], (2, 3)))
        SparseTensor(float32[2, 3], capacity=2, {(0, 0): 0.5, (0, 2): 0.5})
    """
    require_rank(require_sparse(sp_input, "sp_input"), "sp_input", 2)
    require_real(sp_input, "sp_input")
    return sp_input.with_values(_softmax(sp_input))


@jax.jit
def _softmax(tensor: SparseTensor) -> Array:
    values, is_first = sum_in_place(tensor)
    rows, shape = tensor.indices[:, :-1], tensor.shape[:-1]
    if (count := math.prod(shape)) <= tensor.capacity:
        ids = flatten_coordinates(rows, shape)
    else:
        ids, count = group(rows, shape).numbers_by_slot(), tensor.capacity
    return segment_softmax(values, jnp.where(is_first, ids, PADDING), count)
