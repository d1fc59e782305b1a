"""Ops that give the entries new coordinates. None of them sorts, and the slots keep their order."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AxisOrAxes, Shape
from jsparse._core.checks import as_axes, as_axis, as_sparse, require_same_shape, require_sparse
from jsparse._core.dimensions import as_lengths, as_shape
from jsparse._core.host import converted, on_host, xp
from jsparse._core.indexing import all_in_range, is_concrete
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.stacked import StackedTensor, as_stacked
from jsparse._core.strings import moves_strings
from jsparse._core.tensor import SparseTensor
from jsparse._core.wide_integers import multiply_add_divmod
from jsparse.ops.tensor.ordering import transpose
from jsparse.ops.tensor.resizing import with_capacity
from jsparse.ops.tensor.slots import index_dtype, join_slots, project, relocate, stack_columns


@moves_strings
def concat(
    axis: int, sp_inputs: Sequence[SparseTensor], expand_nonconcat_dims: bool = False
) -> SparseTensor:
    """Joins tensors along an axis. Their slots are put end to end.

    Args:
        axis: The axis, which may be negative.
        sp_inputs: Tensors whose other axes have the same lengths.
        expand_nonconcat_dims: Lets those lengths differ, and takes the largest.

    Examples:
        >>> a = jsparse.SparseTensor([[1]], [5.0], (2,))
        >>> jsparse.concat(0, [a, a])
        SparseTensor(float32[4], capacity=2, {(1,): 5.0, (3,): 5.0})
    """
    sp_inputs = _as_tensors(sp_inputs)
    shapes = [tensor.shape for tensor in sp_inputs]
    axis = as_axis(axis, len(shapes[0]))
    others = {shape[:axis] + shape[axis + 1 :] for shape in shapes}
    if len(set(map(len, shapes))) > 1 or (len(others) > 1 and not expand_nonconcat_dims):
        raise ValueError(
            f"`sp_inputs` have the shapes {shapes}, but may differ only on axis {axis}. For equal "
            "ranks, expand_nonconcat_dims=True takes the largest lengths."
        )
    *starts, length = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    largest = tuple(map(max, zip(*shapes, strict=True)))
    corners = tuple(tuple(at * (k == axis) for k in range(len(largest))) for at in starts)
    return placed(list(sp_inputs), corners, (*largest[:axis], length, *largest[axis + 1 :]))


def _as_tensors(tensors: Sequence[SparseTensor] | SparseTensor) -> Sequence[SparseTensor]:
    if isinstance(tensors, SparseTensor):
        require_sparse(tensors, "sp_inputs")
    if not isinstance(tensors, list | tuple) or not tensors:
        raise TypeError(f"`sp_inputs` must be a list of one or more tensors, but is {tensors!r}.")
    return [as_sparse(x, f"sp_inputs[{number}]") for number, x in enumerate(tensors)]


@on_host
@keeps_patterns
@jax.jit(static_argnums=(1, 2))
def placed(tensors: list[SparseTensor], corners: tuple[Shape, ...], shape: Shape) -> SparseTensor:
    """One tensor of this shape, in which each of these starts at its corner."""
    is_moved = map(any, zip(*corners, strict=True))
    dtype = index_dtype([*itertools.compress(shape, is_moved)], *(x.indices for x in tensors))

    def moved(x: SparseTensor, corner: Shape) -> SparseTensor:
        columns = [converted(x.indices[:, axis], dtype) + at for axis, at in enumerate(corner)]
        return relocate(x, xp.stack(columns, axis=1), shape)

    return join_slots(list(map(moved, tensors, corners)))


def stack(
    sp_inputs: Sequence[SparseTensor] | SparseTensor, axis: int = 0, *, mappable: bool = False
) -> SparseTensor:
    """Joins tensors of one shape along a new axis. Their slots are put end to end.

    Args:
        sp_inputs: A list of tensors, or the batch of them that `vmap` or `scan` returned.
        axis: The new axis.
        mappable: Lets `vmap` and `scan` map over the new axis, which must be the first. Each tensor
            is padded to the largest capacity. A batch that is joined on axis 0 is always mappable.

    Examples:
        >>> a = jsparse.SparseTensor([[1]], [5.0], (3,))
        >>> jsparse.stack([a, a])
        SparseTensor(float32[2, 3], capacity=2, {(0, 1): 5.0, (1, 1): 5.0})
        >>> rows = jsparse.stack(jax.vmap(jsparse.from_dense)(jnp.array([[1, 2], [0, 4]])))
        >>> print(rows.shape, jax.vmap(jsparse.reduce_sum)(rows))
        (2, 2) [3 4]
    """
    if isinstance(sp_inputs, StackedTensor):  # What `vmap` makes of stacked results.
        return _with_examples_at(axis, sp_inputs, sp_inputs.ndim - 1, mappable)
    if isinstance(sp_inputs, SparseTensor) and sp_inputs._is_batch:
        return _with_examples_at(axis, as_stacked(sp_inputs), sp_inputs.ndim, mappable)
    tensors = _as_tensors(sp_inputs)
    for number, tensor in enumerate(tensors):
        require_same_shape(tensors[0], tensor, "sp_inputs[0]", f"sp_inputs[{number}]")
    axis = _new_axis(axis, tensors[0].ndim, mappable)
    if mappable:
        return as_stacked(_batch_of(tensors))
    return concat(axis, [expand_dims(tensor, axis) for tensor in tensors])


def _with_examples_at(axis: int, stacked: StackedTensor, rank: int, mappable: bool) -> SparseTensor:
    """Moves the axes that precede the `rank` axes of each example."""
    if not (position := _new_axis(axis, rank, mappable)):
        return stacked
    leading = stacked.ndim - rank
    axes = list(range(leading, stacked.ndim))
    axes[position:position] = range(leading)
    return transpose(stacked._joined(), axes)


def _new_axis(axis: int, rank: int, mappable: bool) -> int:
    if (position := as_axis(axis, rank + 1)) and mappable:
        raise ValueError(f"`axis` is {axis}, but must be 0 for mappable=True.")
    return position


@on_host
@keeps_patterns
@jax.jit
def _batch_of(tensors: Sequence[SparseTensor]) -> SparseTensor:
    capacity = max(tensor.capacity for tensor in tensors)
    joined = join_slots([with_capacity(tensor, capacity) for tensor in tensors])
    indices = joined.indices.reshape(len(tensors), capacity, joined.ndim)
    return SparseTensor._unchecked(indices, joined.values.reshape(indices.shape[:2]), joined.shape)


def expand_dims(sp_input: SparseTensor, axis: int | None = None) -> SparseTensor:
    """Inserts an axis of length one; by default, at the end.

    Examples:
        >>> jsparse.expand_dims(jsparse.SparseTensor([[2]], [5.0], (3,)), 0)
        SparseTensor(float32[1, 3], capacity=1, {(0, 2): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    shape = sp_input.shape
    axis = as_axis(-1 if axis is None else axis, len(shape) + 1)
    indices = _insert_zeros(sp_input.indices, axis)
    return SparseTensor._unchecked(indices, sp_input.values, (*shape[:axis], 1, *shape[axis:]))


@on_host
@keeps_patterns
@jax.jit(static_argnums=1)
def _insert_zeros(indices: Array, axis: int) -> Array:
    zeros = xp.zeros((len(indices), 1), indices.dtype)
    return xp.concatenate([indices[:, :axis], zeros, indices[:, axis:]], axis=1)


@moves_strings
def squeeze(sp_input: SparseTensor, axis: AxisOrAxes | None = None) -> SparseTensor:
    """Removes these axes of length one; by default, all of them.

    Examples:
        >>> jsparse.squeeze(jsparse.SparseTensor([[0, 2]], [5.0], (1, 3)))
        SparseTensor(float32[3], capacity=1, {(2,): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    shape = sp_input.shape
    ones = tuple(k for k, length in enumerate(shape) if length == 1)
    axes = ones if axis is None else as_axes(axis, len(shape))
    if not set(axes) <= set(ones):
        raise ValueError(
            f"`axis` is {axis}, but of shape {shape} only the axes {list(ones)} have length one."
        )
    return _project(sp_input, tuple(k for k in range(len(shape)) if k not in axes))


_project = on_host(keeps_patterns(jax.jit(project, static_argnums=1)))


@moves_strings
def reset_shape(sp_input: SparseTensor, new_shape: Sequence[int] | None = None) -> SparseTensor:
    """The same entries in a larger shape, or by default in the smallest that holds them.

    The default depends on the data, so it does not work under `jit`.

    Examples:
        >>> jsparse.reset_shape(jsparse.SparseTensor([[0, 2]], [5.0], (9, 9)))
        SparseTensor(float32[1, 3], capacity=1, {(0, 2): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    old = sp_input.shape
    if new_shape is not None:
        shape = as_shape(new_shape, "new_shape")
        if len(shape) != len(old) or any(map(operator.lt, shape, old)):
            raise ValueError(
                f"`new_shape` is {shape}, but must have the rank of {old} and no shorter axis. "
                "To cut entries off, use jsparse.slice."
            )
    elif is_concrete(sp_input.indices):
        indices = np.asarray(sp_input.indices)
        largest = indices[all_in_range(indices, old)].max(axis=0, initial=-1)
        shape = tuple(coordinate + 1 for coordinate in largest.tolist())
    else:
        raise ValueError("`sp_input` is traced, so its smallest shape is unknown. Pass new_shape.")
    return _relocate(sp_input, sp_input.indices, shape)


_relocate = on_host(keeps_patterns(jax.jit(relocate, static_argnums=2)))


@moves_strings
def reshape(sp_input: SparseTensor, shape: Sequence[int]) -> SparseTensor:
    """The same elements, in row-major order, in another shape. One length may be -1.

    The number of elements may exceed what the indices' dtype holds; only each length must fit.

    Examples:
        >>> jsparse.reshape(jsparse.SparseTensor([[1, 2]], [5.0], (2, 3)), [3, -1])
        SparseTensor(float32[3, 2], capacity=1, {(2, 1): 5.0})
    """
    sp_input = as_sparse(sp_input, "sp_input")
    old = sp_input.shape
    asked = as_lengths(shape, "shape")
    known = math.prod(length for length in asked if length != -1)
    inferred = math.prod(old) // known if known > 0 and asked.count(-1) == 1 else -1
    new = tuple(inferred if length == -1 else length for length in asked)
    if math.prod(new) != math.prod(old) or min(new, default=0) < 0:
        raise ValueError(
            f"`shape` is {asked}, which does not give one way to hold the {math.prod(old)} "
            f"elements of shape {old}. At most one length may be -1."
        )
    return sp_input if new == old else _reshape(sp_input, new)


@at_round_sizes("slots")
@keeps_patterns
@jax.jit(static_argnums=1)
def _reshape(tensor: SparseTensor, shape: Shape) -> SparseTensor:
    dtype = index_dtype([*tensor.shape, *shape], tensor.indices)
    unsigned = tensor.indices.astype(f"uint{8 * dtype.itemsize}")
    columns = [jnp.zeros(tensor.capacity, unsigned.dtype)] * len(shape)
    for old, new in () if 0 in shape else _blocks(tensor.shape, shape):
        columns[new] = _change_radix(list(unsigned.T[old]), tensor.shape[old], shape[new])
    return relocate(tensor, stack_columns(columns, unsigned).astype(dtype), shape)


def _blocks(old: tuple[int, ...], new: tuple[int, ...]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold equally many elements, and so reshape on their own."""

    def ends(shape: Shape) -> dict[int, int]:
        sizes = itertools.accumulate(shape, operator.mul, initial=1)
        return {size: end for end, size in enumerate(sizes)}

    old_ends, new_ends = ends(old), ends(new)
    for begin, end in itertools.pairwise(sorted(old_ends.keys() & new_ends.keys())):
        yield slice(old_ends[begin], old_ends[end]), slice(new_ends[begin], new_ends[end])


def _change_radix(columns: list[Array], old: tuple[int, ...], new: tuple[int, ...]) -> list[Array]:
    """Horner's rule on a number whose digits have the radices `new`, so that nothing overflows."""
    number = columns[0].dtype.type
    digits = [jnp.zeros_like(columns[0])] * len(new)
    if math.prod(old) <= np.iinfo(number).max:  # The position fits in one word.
        position = digits[0]
        for column, length in zip(columns, old, strict=True):
            position = position * number(length) + column
        columns, old = [position], (0,)
    for carry, length in zip(columns, old, strict=True):
        for k in reversed(range(len(new))):
            carry, digits[k] = multiply_add_divmod(digits[k], length, carry, new[k])
    return digits
