"""Reductions over the axes of a tensor, and the softmax along its last."""

import math
from typing import Literal, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AxisOrAxes, Scalar, Shape
from jsparse._core.capacity import MOST_SLOTS, compact, fit
from jsparse._core.checks import as_axes, as_fill, as_sparse, require_rank, require_real
from jsparse._core.dimensions import exceeds
from jsparse._core.dtypes import float_dtype, widened_dtype
from jsparse._core.failures import OnError
from jsparse._core.indexing import PADDING, flatten_coordinates, take_rows
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.axis_sums.kernel import axis_sums
from jsparse.kernels.group.kernel import group
from jsparse.kernels.products.kernel import sum_by_row
from jsparse.ops.embedding.segments import segment_extreme, segment_softmax
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.elementwise import astype
from jsparse.ops.tensor.ordering import require_sums_fit, sum_duplicates, sum_in_place, widened
from jsparse.ops.tensor.shapes import expand_dims
from jsparse.ops.tensor.slots import all_coordinates, project

Axes = tuple[int, ...]


@overload
def reduce_sum(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    output_is_sparse: Literal[False] = ...,
) -> Array: ...
@overload
def reduce_sum(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    *,
    output_is_sparse: Literal[True],
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> SparseTensor: ...
@overload
def reduce_sum(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    output_is_sparse: bool = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> SparseTensor | Array: ...
def reduce_sum(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor | Array:
    """Sums over some axes. Booleans are counted, and narrow integers widen as in `jnp.sum`.

    Args:
        sp_input: A tensor.
        axis: An axis or several, negative ones too. None means all, and an empty list none.
        keepdims: Keeps the reduced axes, with length one.
        output_is_sparse: Returns a coalesced `SparseTensor`, with an entry for each slice that has
            any, in place of a dense array.
        capacity: A sparse result's number of slots. By default it is exact, and under `jit` the
            smaller of the input's capacity and the result's size.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2], [2, 1]], [1.0, 2.0, 4.0], (3, 3))
        >>> print(jsparse.reduce_sum(a, axis=1))
        [3. 0. 4.]
    """
    return _reduce("sum", sp_input, axis, keepdims, output_is_sparse, capacity, on_error)


@overload
def reduce_max(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    output_is_sparse: Literal[False] = ...,
    *,
    fill_value: Scalar | None = ...,
) -> Array: ...
@overload
def reduce_max(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    *,
    output_is_sparse: Literal[True],
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> SparseTensor: ...
@overload
def reduce_max(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    output_is_sparse: bool = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
    fill_value: Scalar | None = ...,
) -> SparseTensor | Array: ...
def reduce_max(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
    fill_value: Scalar | None = None,
) -> SparseTensor | Array:
    """The largest entry over some axes. For the arguments, see `reduce_sum`.

    As in TensorFlow, implicit zeros do not count, and a slice without entries gives zero, or in a
    dense result `fill_value`. In the method `max`, which follows SciPy, they do count. Ties share
    the gradient equally.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2]], [-3.0, -1.0], (2, 3))
        >>> print(jsparse.reduce_max(a, axis=1))
        [-1.  0.]
    """
    return _reduce(
        "max", sp_input, axis, keepdims, output_is_sparse, capacity, on_error, fill_value
    )


@overload
def reduce_min(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    output_is_sparse: Literal[False] = ...,
    *,
    fill_value: Scalar | None = ...,
) -> Array: ...
@overload
def reduce_min(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    *,
    output_is_sparse: Literal[True],
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> SparseTensor: ...
@overload
def reduce_min(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = ...,
    keepdims: bool | None = ...,
    output_is_sparse: bool = ...,
    *,
    capacity: int | None = ...,
    on_error: OnError = ...,
    fill_value: Scalar | None = ...,
) -> SparseTensor | Array: ...
def reduce_min(
    sp_input: SparseTensor,
    axis: AxisOrAxes | None = None,
    keepdims: bool | None = None,
    output_is_sparse: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
    fill_value: Scalar | None = None,
) -> SparseTensor | Array:
    """The smallest entry over some axes. See `reduce_max`.

    Implicit zeros do not count. In the method `min`, which follows SciPy, they do.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 2]], [3.0, 1.0], (2, 3))
        >>> print(jsparse.reduce_min(a, axis=1))
        [1. 0.]
    """
    return _reduce(
        "min", sp_input, axis, keepdims, output_is_sparse, capacity, on_error, fill_value
    )


def reduce_sum_sparse(
    sp_input: SparseTensor,
    reduction_axes: AxisOrAxes | None = None,
    keep_dims: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """`reduce_sum` with a sparse result, except that an empty list of axes also means all.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [2, 1]], [1.0, 4.0], (3, 3))
        >>> jsparse.reduce_sum_sparse(a, [], keep_dims=True)
        SparseTensor(float32[1, 1], capacity=1, {(0, 0): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    axes = _all_if_empty(sp_input.ndim, reduction_axes)
    return cast(SparseTensor, _reduce("sum", sp_input, axes, keep_dims, True, capacity, on_error))


def reduce_max_sparse(
    sp_input: SparseTensor,
    reduction_axes: AxisOrAxes | None = None,
    keep_dims: bool = False,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """`reduce_max` with a sparse result, except that an empty list of axes also means all.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [2, 1]], [1.0, 4.0], (3, 3))
        >>> jsparse.reduce_max_sparse(a, 1)
        SparseTensor(float32[3], capacity=2, {(0,): 1.0, (2,): 4.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    axes = _all_if_empty(sp_input.ndim, reduction_axes)
    return cast(SparseTensor, _reduce("max", sp_input, axes, keep_dims, True, capacity, on_error))


def _all_if_empty(rank: int, axes: AxisOrAxes | None) -> tuple[int, ...] | None:
    return None if axes is None else as_axes(axes, rank, "reduction_axes") or None


def _reduce(
    kind: str,
    tensor: SparseTensor,
    axis: AxisOrAxes | None,
    keepdims: bool | None,
    is_sparse: bool,
    capacity: int | None,
    on_error: OnError,
    fill_value: Scalar | None = None,
) -> SparseTensor | Array:
    tensor = as_sparse(tensor, "sp_input")
    rank = tensor.ndim
    if kind != "sum":
        require_real(require_sums_fit(tensor, "sp_input"), "sp_input")
    elif (dtype := widened_dtype(tensor.dtype)) != tensor.dtype:
        tensor = astype(tensor, dtype)
    axes = tuple(range(rank)) if axis is None else as_axes(axis, rank)
    kept = tuple(k for k in range(rank) if k not in axes)
    shape = tuple(
        n if k in kept else 1 for k, n in enumerate(tensor.shape) if keepdims or k in kept
    )
    fill = None if fill_value is None else as_fill(fill_value, tensor.dtype, "fill_value")
    if not is_sparse:
        return _to_array(tensor, kind, kept, shape, fill)
    if fill is not None:
        raise ValueError(
            "`fill_value` is for a dense result, since a sparse one has no entry for an empty "
            "slice. Pass output_is_sparse=False."
        )
    result, count = _to_tensor(tensor, kind, kept, shape)
    return fit(result, count, capacity, on_error, tensor.capacity)


@at_round_sizes("dense")
@jax.jit(static_argnums=(1, 2, 3))
def _to_array(
    tensor: SparseTensor, kind: str, kept: Axes, shape: Shape, fill: Array | None
) -> Array:
    if exceeds(math.prod(shape), MOST_SLOTS):
        return to_dense(_to_tensor(tensor, kind, kept, shape)[0], fill)
    dense, has_terms = _flat_result(tensor, kind, kept)
    return (dense if fill is None else jnp.where(has_terms, dense, fill)).reshape(shape)


@at_round_sizes("entries")
@keeps_patterns
@jax.jit(static_argnums=(1, 2, 3))
def _to_tensor(
    tensor: SparseTensor, kind: str, kept: Axes, shape: Shape
) -> tuple[SparseTensor, Array]:
    if exceeds(tensor.capacity + 1, math.prod(shape)) or math.prod(shape) == 1:  # It needs no sort.
        dense, has_terms = _flat_result(tensor, kind, kept)
        coordinates = all_coordinates(shape).astype(tensor.indices.dtype)
        return compact(SparseTensor._unchecked(coordinates, dense, shape), has_terms)
    terms = project(tensor if kind == "sum" else sum_duplicates(tensor)[0], kept)
    for axis in range(tensor.ndim) if len(shape) == tensor.ndim else ():
        terms = terms if axis in kept else expand_dims(terms, axis)
    if kind == "sum":
        return sum_duplicates(terms)
    groups = group(terms.indices, shape)
    values = take_rows(terms.values, groups.order)
    extremes = segment_extreme(values, groups.numbers, values.shape[0], kind == "max", 0)
    return SparseTensor._unchecked(groups.distinct_keys(), extremes, shape), groups.size


def _offsets(tensor: SparseTensor, kept: Axes) -> Array | None:
    """Those of the rows or columns that are kept, if a prepared matrix has its slots so ordered."""
    if not tensor.is_prepared or len(kept) != 1:
        return None
    compressed = tensor._compressed[kept[0]]
    return compressed.offsets if compressed.slots is None else None


def _flat_result(tensor: SparseTensor, kind: str, kept: Axes) -> tuple[Array, Array]:
    """The dense result as a vector, and which of its elements have any terms."""
    if kind == "sum":
        return axis_sums(tensor.indices, tensor.values, tensor.shape, kept, _offsets(tensor, kept))
    values, is_first = sum_in_place(tensor)
    rest = project(tensor, kept)
    places = jnp.where(is_first, flatten_coordinates(rest.indices, rest.shape), PADDING)
    size = math.prod(rest.shape)
    has_terms = sum_by_row(jnp.ones(places.shape[0], np.float32), places, size) > 0
    return segment_extreme(values, places, size, kind == "max", 0), has_terms


def softmax(sp_input: SparseTensor) -> SparseTensor:
    """The softmax over the entries along the last axis. Implicit zeros take no part.

    The slots stay, and a prepared matrix stays prepared. Duplicates are summed first, into the
    first of their slots.

    Examples:
        >>> jsparse.softmax(jsparse.SparseTensor([[0, 0], [0, 2]], [7.0, 7.0], (2, 3)))
        SparseTensor(float32[2, 3], capacity=2, {(0, 0): 0.5, (0, 2): 0.5})
    """
    require_rank(sp_input := as_sparse(sp_input, "sp_input"), "sp_input", 2)
    require_real(sp_input, "sp_input")
    return sp_input.with_values(_softmax(sp_input))


@at_round_sizes("slots")
@jax.jit
def _softmax(tensor: SparseTensor) -> Array:
    values, is_first = sum_in_place(widened(tensor))
    rows, shape = tensor.indices[:, :-1], tensor.shape[:-1]
    if not exceeds(count := math.prod(shape), tensor.capacity):
        ids = flatten_coordinates(rows, shape)
    else:
        ids, count = group(rows, shape).numbers_by_slot(), tensor.capacity
    shares = segment_softmax(values, jnp.where(is_first, ids, PADDING), count)
    return shares.astype(float_dtype(tensor.dtype))
