"""Operations that pick some rows of an array or put them back, and which rows those are."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.indexing import PADDING, as_indices, in_range
from jsparse._core.jaxprs import Equation, type_of
from jsparse._core.mesh import axes_of, explicit_mesh, result_type
from jsparse._core.primitive import TreePrimitive


class Selection(Hashable, Protocol):
    """A table that is stored among the rows of a larger array."""

    @property
    def height(self) -> int:
        """The table's number of rows."""

    def read(self, array: Array) -> Array:
        """The whole table. It must be linear, and split the table as the array is split."""

    def rows_of(self, ids: Array) -> Array:
        """The array's rows for ids in range. A row of -1 reads as zeros."""


def select_rows(array: Array, selection: Selection) -> Array:
    """`selection.read(array)`, as one operation that `grad` can see through."""
    return _select(None, array, selection=selection, num_rows=selection.height)


def _type(_: None, x: Shaped, *, selection: Selection, num_rows: int) -> jax.ShapeDtypeStruct:
    return result_type((num_rows, *x.shape[1:]), x.dtype, explicit_mesh(x), *axes_of(x))


def _read(platform: str, _: None, array: Array, *, selection: Selection, num_rows: int) -> Array:
    return selection.read(array)


def _write(platform: str, _: None, table: Array, *, selection: Selection, num_rows: int) -> Array:
    array = _type(None, table, selection=selection, num_rows=num_rows)
    return jax.linear_transpose(selection.read, array)(table)[0]


def _define_rules(primitive: TreePrimitive, opposite: TreePrimitive) -> None:
    def transpose(which: int, cotangent: Array, _: None, x: Shaped, **params: PyTree) -> Array:
        return opposite(None, cotangent, selection=params["selection"], num_rows=x.shape[0])

    def batch(size: int, operands: PyTree, batched: PyTree, **params: PyTree) -> Array:
        return jnp.moveaxis(primitive(None, jnp.moveaxis(operands[1], 0, 1), **params), 1, 0)

    primitive.define_bilinear(transpose)
    primitive.define_batching(batch)
    primitive.define_sharding(lambda run, *operands, **params: run(*operands, **params))


_select = TreePrimitive("select_rows", result_types=_type, xla=_read)
_place = TreePrimitive("place_rows", result_types=_type, xla=_write)
_define_rules(_select, _place)
_define_rules(_place, _select)

SELECT, PLACE = _select.primitive.name, _place.primitive.name
# Each takes some rows of its first operand.
SLICES = ("slice", "dynamic_slice", SELECT)
# Their transposes, each with the position of the operand that holds the rows.
PLACEMENTS = {"pad": 0, "dynamic_update_slice": 1, PLACE: 0}


def _as_signed(index: PyTree) -> Array:
    """One of XLA's indices as int32 or int64. An unsigned one that does not fit stays too large."""
    index = jnp.asarray(index)
    if index.dtype.kind == "u" and index.dtype.itemsize >= 4:
        index = jnp.minimum(index, np.array(np.iinfo(index.dtype).max // 2, index.dtype))
    return as_indices(index, "index")


def rows_in_array(equation: Equation, operands: Sequence[Array | None], ids: Array) -> Array:
    """For a slice or a placement, the larger array's rows for `ids` of the smaller one."""
    name, params = equation.primitive.name, equation.params
    arrays = (equation.invars[PLACEMENTS.get(name, 0)], equation.outvars[0])
    height, num_rows = sorted(type_of(x).shape[0] for x in arrays)
    if num_rows > np.iinfo(ids.dtype).max:
        ids = ids.astype(np.int64)
    if name in (SELECT, PLACE):
        height, rows = params["selection"].height, params["selection"].rows_of(ids)
    elif name == "slice":
        rows = int(params["start_indices"][0]) + int((params["strides"] or [1])[0]) * ids
    elif name == "pad":
        low, _, gap = map(int, params["padding_config"][0])
        rows = low + (gap + 1) * ids
    else:
        start = _as_signed(operands[PLACEMENTS.get(name, 0) + 1])
        rows = jnp.clip(start, 0, num_rows - height).astype(ids.dtype) + ids
    return jnp.where(in_range(ids, height), rows, PADDING)


def rows_of_windows(
    index: Array, axes: Sequence[int], height: int, num_rows: int
) -> tuple[Array, Array]:
    """For a gather or a scatter of `height` whole rows at each index, whose entries name `axes`.

    Returns `[..., height]` rows, clipped, and `[..., 1]` whether the window lies inside the array.
    """
    index, column = _as_signed(index), axes.index(0)
    first = jnp.clip(index[..., column : column + 1], 0, num_rows - height)
    leading = tuple(range(index.ndim - 1))
    inside = jnp.where(np.expand_dims(np.arange(len(axes)) == column, leading), first, 0)
    rows = first + jnp.expand_dims(jnp.arange(height, dtype=index.dtype), leading)
    return rows, jnp.all(index == inside, axis=-1, keepdims=True)
