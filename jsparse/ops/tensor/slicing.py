"""Parts of a tensor, picked by coordinates: ranges, ids, and `tensor[...]`."""

import builtins
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike, Shape
from jsparse._core.capacity import (
    choose_expanded_capacity,
    compact,
    guard_overflow,
    is_exact,
    take_slots,
)
from jsparse._core.checks import as_axis, as_ids, as_size, as_sparse, require_sparse
from jsparse._core.dimensions import as_shape
from jsparse._core.failures import OnError
from jsparse._core.host import converted, is_on_host, on_host, xp
from jsparse._core.indexing import PADDING, computed_at_once, in_range, is_concrete, take_rows
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.strings import moves_strings
from jsparse._core.tensor import SparseTensor
from jsparse.ops.tensor.dense import to_dense
from jsparse.ops.tensor.resizing import trim
from jsparse.ops.tensor.searching import find_slots, picked_natively
from jsparse.ops.tensor.shapes import expand_dims
from jsparse.ops.tensor.slots import (
    Matches,
    all_coordinates,
    index_dtype,
    project,
    relocate,
    stack_columns,
    total_count,
)

_WHOLE = builtins.slice(None)


@moves_strings
def slice(
    sp_input: SparseTensor,
    start: Sequence[int],
    size: Sequence[int],
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """The entries in a box, which is clipped to the tensor.

    Args:
        sp_input: A tensor.
        start: The box's first coordinate on each axis. Static.
        size: Its length on each axis. Static.
        capacity: The result's number of slots. By default it is exact, and under `jit` that of
            the input.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.slice(jsparse.SparseTensor([[0], [3]], [1.0, 5.0], (4,)), [2], [9])
        SparseTensor(float32[2], capacity=1, {(1,): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    shape = sp_input.shape
    start, size = as_shape(start, "start"), as_shape(size, "size")
    if not len(start) == len(size) == len(shape):
        raise ValueError(
            f"`start` is {start} and `size` is {size}, but each needs one number for every axis "
            f"of shape {shape}."
        )
    cuts = [builtins.slice(first, first + n) for first, n in zip(start, size, strict=True)]
    return trim(_cut(sp_input, cuts), capacity, on_error)


@moves_strings
def split(
    sp_input: SparseTensor,
    num_split: int,
    axis: int,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> list[SparseTensor]:
    """Cuts an axis into `num_split` pieces. If they cannot be equal, the first are one longer.

    `capacity` and `on_error` hold for each piece; see `slice`.

    Examples:
        >>> [piece.shape for piece in jsparse.split(jsparse.eye(5), 2, axis=0)]
        [(3, 5), (2, 5)]
    """
    sp_input = as_sparse(sp_input, "sp_input")
    axis = as_axis(axis, sp_input.ndim)
    length = sp_input.shape[axis]
    if not 1 <= as_size(num_split, "num_split") <= length:
        raise ValueError(
            f"`num_split` is {num_split}, but must be from 1 to {length}, the axis's length."
        )
    short, longer = divmod(length, num_split)
    ends = [piece * short + min(piece, longer) for piece in range(num_split + 1)]
    return [
        trim(_cut(sp_input, [*[_WHOLE] * axis, builtins.slice(*span)]), capacity, on_error)
        for span in itertools.pairwise(ends)
    ]


def _cut(tensor: SparseTensor, cuts: Sequence[builtins.slice]) -> SparseTensor:
    """Applies slices to the leading axes. Entries outside them become padding."""
    cuts = [*cuts, *[_WHOLE] * (tensor.ndim - len(cuts))]
    ranges = [range(length)[cut] for length, cut in zip(tensor.shape, cuts, strict=True)]
    starts = [max(span.start, 0) for span in ranges]
    steps = tuple(span.step if len(span) > 1 else 1 for span in ranges)
    dtype = index_dtype([*starts, *map(abs, steps)], tensor.indices)
    # The starts are not static, so that a loop over equal slices compiles once.
    return _shifted(tensor, np.array(starts, dtype), steps, tuple(map(len, ranges)))


@on_host
@keeps_patterns
@jax.jit(static_argnums=(2, 3))
def _shifted(
    tensor: SparseTensor, starts: Array, steps: tuple[int, ...], shape: Shape
) -> SparseTensor:
    def moved(indices: Array) -> tuple[list[Array], Array]:
        columns, is_inside = [], xp.ones(indices.shape[0], bool)
        for axis, step in enumerate(steps):
            column = converted(indices[:, axis], starts.dtype) - starts[axis]
            if step != 1:
                column, remainders = xp.divmod(column, step)
                is_inside &= remainders == 0
            is_inside &= in_range(column, shape[axis])
            columns.append(column)
        return columns, is_inside

    if is_on_host():  # NumPy fuses nothing, so the rest is done on the few slots that stay.
        tensor, _ = compact(tensor, moved(tensor.indices)[1])
    columns, is_inside = moved(tensor.indices)
    return relocate(tensor, stack_columns(columns, tensor.indices), shape, is_inside)


@moves_strings
def gather(
    sp_input: SparseTensor,
    indices: ArrayLike,
    axis: int = 0,
    *,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Picks slices along an axis, like `jnp.take`. For a prepared matrix this needs no sort.

    Args:
        sp_input: A tensor.
        indices: Ids of any shape, which takes the place of the axis. They may repeat. A negative
            one is padding, and gives an empty slice.
        axis: The axis, which may be negative.
        capacity: The result's number of slots. By default it is exact. Under `jit` it is enough
            for full slices without repeated coordinates, which is often far more than is needed.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.gather(jsparse.eye(3), [2, 2])
        SparseTensor(float32[2, 3], capacity=2, {(0, 2): 1.0, (1, 2): 1.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    axis = as_axis(axis, sp_input.ndim)
    return _gather(sp_input, {axis: indices}, axis, capacity, on_error)


@on_host
def _gather(
    tensor: SparseTensor,
    ids_by_axis: Mapping[int, ArrayLike],
    position: int,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor:
    """Replaces some axes by the broadcast shape of their ids, which goes to `position`."""
    axes = tuple(ids_by_axis)
    if is_on_host() and axes == (position,) and capacity is None and on_error == "raise":
        picked = picked_natively(tensor, position, ids_by_axis[position])
        if picked is not None:
            return picked
    with computed_at_once(ids_by_axis):
        ids = [
            as_ids(data, tensor.shape[axis], "indices", f"the length of axis {axis}")
            for axis, data in ids_by_axis.items()
        ]
    shape = np.broadcast_shapes(*(x.shape for x in ids))
    if not (shape or is_on_host()):
        return trim(_at_scalars(tensor, ids, axes), capacity, on_error)
    matches, count = _find(tensor, ids, axes)
    slice_size = math.prod(n for axis, n in enumerate(tensor.shape) if axis not in axes)
    repeats = math.prod(shape) if is_exact(count) else _most_repeats([*ids_by_axis.values()], shape)
    bound = tensor.capacity * repeats
    size = choose_expanded_capacity(count, math.prod(shape) * slice_size, bound, capacity)
    result = _copy_matches(tensor, matches, axes, shape, position, size)
    return guard_overflow(result, count, bound, on_error)


def _most_repeats(ids: list[ArrayLike], shape: Shape) -> int:
    """How often an entry can be picked."""
    if not is_concrete(ids):
        return math.prod(shape)
    queries = np.stack([np.broadcast_to(x, shape).ravel() for x in ids], axis=1)
    return int(np.unique(queries, axis=0, return_counts=True)[1].max(initial=0))


@keeps_patterns
@jax.jit(static_argnums=2)
def _at_scalars(tensor: SparseTensor, ids: list[Array], axes: tuple[int, ...]) -> SparseTensor:
    dtype = index_dtype((), tensor.indices, *ids)
    wanted = jnp.stack([x.astype(dtype) for x in ids])
    is_wanted = (tensor.indices[:, np.array(axes)].astype(dtype) == wanted[None]).all(axis=1)
    return project(tensor, [axis for axis in range(tensor.ndim) if axis not in axes], is_wanted)


@on_host
@keeps_patterns
@jax.jit(static_argnums=2)
def _find(tensor: SparseTensor, ids: list[Array], axes: tuple[int, ...]) -> tuple[Matches, Array]:
    dtype = index_dtype((), *ids)
    queries = xp.stack([x.astype(dtype).ravel() for x in xp.broadcast_arrays(*ids)], axis=1)
    matches = find_slots(tensor, axes, queries)
    return matches, total_count(matches.counts)


@on_host
@keeps_patterns
@jax.jit(static_argnums=(2, 3, 4, 5))
def _copy_matches(
    tensor: SparseTensor,
    matches: Matches,
    axes: tuple[int, ...],
    shape: Shape,
    position: int,
    size: int,
) -> SparseTensor:
    queries, slots = matches.pairs(size)
    picked = take_slots(tensor, slots)
    rest = [axis for axis in range(tensor.ndim) if axis not in axes]
    columns, lengths = [picked.indices[:, k] for k in rest], [tensor.shape[k] for k in rest]
    new = [queries] if len(shape) == 1 else take_rows(all_coordinates(shape), queries, PADDING).T
    columns[position:position] = [column.astype(picked.indices.dtype) for column in new]
    lengths[position:position] = shape
    indices = stack_columns(columns, picked.indices)
    return SparseTensor._unchecked(indices, picked.values, tuple(lengths))


def get_item(tensor: SparseTensor, key: object) -> SparseTensor | Array:
    """`tensor[key]`, as in NumPy, except that a negative id in an array is padding.

    The result is a `SparseTensor`, or a dense scalar if no axis is left.
    """
    require_sparse(tensor, "the indexed tensor")
    items = key if isinstance(key, tuple) else (key,)
    result = _subscript(tensor, tuple(map(_list_as_array, items)))
    return result if result.ndim else to_dense(result)[()]


def _list_as_array(item: object) -> object:
    if not (isinstance(item, list) and item):
        return item
    # Python's integers are the usual case, and the quick one to tell.
    return np.array(item) if set(map(type, item)) == {int} or is_concrete(item) else item


@moves_strings
@on_host
def _subscript(tensor: SparseTensor, key: tuple[Any, ...]) -> SparseTensor:
    # As in NumPy, the ids' axes stay in place only if they are written side by side.
    are_ids = [not (x is None or x is ... or isinstance(x, builtins.slice)) for x in key]
    are_adjacent = sum(is_id for is_id, _ in itertools.groupby(are_ids)) == 1
    items = _one_item_an_axis(key, tensor.shape)
    for axis in (axis for axis, item in enumerate(items) if item is None):
        tensor = expand_dims(tensor, axis)
    cuts = [item if isinstance(item, builtins.slice) else _WHOLE for item in items]
    if any(cut != _WHOLE for cut in cuts):
        tensor = _cut(tensor, cuts)
    ids = {k: x for k, x in enumerate(items) if not (x is None or isinstance(x, builtins.slice))}
    return _gather(tensor, ids, min(ids) if are_adjacent else 0) if ids else trim(tensor)


def _one_item_an_axis(key: tuple[Any, ...], shape: Shape) -> list[Any]:
    """Spells out `...` and masks, and wraps Python's negative integers."""
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not ... for x in key)
    if used > len(shape) or sum(x is ... for x in key) > 1:
        raise IndexError(
            f"The index names {used} axes and has {sum(x is ... for x in key)} ellipses, but shape "
            f"{shape} allows {len(shape)} and one."
        )
    items: list[Any] = []
    for item in key:
        axis = sum(x is not None for x in items)
        if item is ...:
            items += [_WHOLE] * (len(shape) - used)
        elif _is_mask(item) or isinstance(item, bool):
            items += _positions_in(item, shape[axis:])
        elif isinstance(item, int | np.integer):
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"The index {item} is outside axis {axis} of shape {shape}.")
            items.append(int(item) % shape[axis])
        else:
            items.append(item)
    return items


def _is_mask(item: object) -> bool:
    return getattr(item, "dtype", None) == np.dtype(bool)


def _positions_in(mask: AnyArray, shape: Shape) -> tuple[np.ndarray, ...]:
    if isinstance(mask, SparseTensor):
        raise TypeError(
            "The mask is a SparseTensor, but must be dense. To keep the entries at which it is "
            "true, use jsparse.retain(tensor, mask)."
        )
    if not is_concrete(mask):
        raise ValueError("The mask is traced, so the result's shape is unknown. Pass integer ids.")
    if not np.ndim(mask) or mask.shape != shape[: mask.ndim]:
        raise IndexError(f"The mask has shape {np.shape(mask)}, but the axes left are {shape}.")
    return np.nonzero(np.asarray(mask))
