"""Turns a batched, broadcast product of sparse tensors into one product of two matrices."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.dimensions import exceeds, is_symbolic
from jsparse._core.indexing import PADDING, take_rows
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import group
from jsparse.kernels.products.compressed import with_rows
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.spgemm.kernel import ProductShape
from jsparse.ops.linalg.matmul import product_shape
from jsparse.ops.linalg.matrices import flatten_axes, pick_axes
from jsparse.ops.tensor.ordering import pattern_of

# The kernels take time and memory for every row and column. Where these outnumber the slots by
# more than this, only those that are in use get a number.
_MOST_IDS_PER_SLOT = 8
_FEW_IDS = 2**12


class _Numbers(NamedTuple):
    """Numbers for the coordinates on some axes, in row-major order."""

    ids: list[Array]  # For the slots of each tensor; -1 for padding.
    bound: int
    coordinates: Array | None  # Those of each number. None: a number is a row-major position.


class Operands(NamedTuple):
    """Two matrices, and what the rows and the columns of their product stand for."""

    a: Pattern
    b: Pattern
    row_coordinates: Array | None
    col_coordinates: Array | None
    sizes: ProductShape
    # The axes of the result, which has `shape`, that make up a row and a column.
    row_axes: tuple[int, ...]
    col_axes: tuple[int, ...]
    shape: Shape
    index_dtype: np.dtype

    def result_indices(self, pairs: Array) -> Array:
        """From `[slots, 2]` rows and columns to coordinates of the result."""
        is_plain = self.row_coordinates is None and self.col_coordinates is None
        if is_plain and (self.row_axes, self.col_axes) == ((0,), (1,)):
            return pairs.astype(self.index_dtype)
        indices = jnp.zeros((pairs.shape[0], len(self.shape)), self.index_dtype)
        sides = (self.row_axes, self.row_coordinates), (self.col_axes, self.col_coordinates)
        for ids, (axes, coordinates) in zip(pairs.T, sides, strict=True):
            if coordinates is None:
                columns = jnp.unravel_index(ids, [max(1, self.shape[axis]) for axis in axes])
            else:
                columns = tuple(take_rows(coordinates, ids).T)
            for axis, column in zip(axes, columns, strict=True):
                indices = indices.at[:, axis].set(column.astype(self.index_dtype))
        return jnp.where(pairs[:, :1] < 0, PADDING, indices)


def as_matrices(a: SparseTensor, b: SparseTensor) -> Operands:
    """Batch axes of `a` join the rows, shared ones the inner axis too, and others the columns."""
    shape = product_shape(a.shape, b.shape, "a", "b")
    batch = max(a.ndim, b.ndim, 2) - 2
    # From the axes of the result to those of an operand, where that is not broadcast.
    in_a, in_b = (
        {
            batch - (x.ndim - 2) + axis: axis
            for axis in range(x.ndim - 2)
            if x.shape[axis] == shape[batch - (x.ndim - 2) + axis]
        }
        for x in (a, b)
    )
    shared = [axis for axis in in_a if axis in in_b]
    a_inner = [*(in_a[axis] for axis in shared), a.ndim - 1]
    b_inner = [*(in_b.pop(axis) for axis in shared), max(b.ndim - 2, 0)]
    if a.ndim > 1:
        in_a[batch] = a.ndim - 2
    if b.ndim > 1:
        in_b[len(shape) - 1] = b.ndim - 1

    slots = a.capacity + b.capacity
    rows = _number([(a, list(in_a.values()))], slots)
    inner = _number([(a, a_inner), (b, b_inner)], slots)
    cols = _number([(b, list(in_b.values()))], slots)
    return Operands(
        _pattern(a, rows, inner._replace(ids=inner.ids[:1])),
        _pattern(b, inner._replace(ids=inner.ids[1:]), cols),
        rows.coordinates,
        cols.coordinates,
        (rows.bound, inner.bound, cols.bound),
        tuple(in_a),
        tuple(in_b),
        shape,
        np.result_type(a.indices.dtype, b.indices.dtype),
    )


def _number(parts: list[tuple[SparseTensor, list[int]]], slots: int) -> _Numbers:
    """Numbers the coordinates that some tensors have, each on its own axes of the same lengths."""
    bounds = tuple(parts[0][0].shape[axis] for axis in parts[0][1])
    most = _FEW_IDS if is_symbolic(slots) else max(_FEW_IDS, _MOST_IDS_PER_SLOT * slots)
    if not exceeds(math.prod(bounds), min(most, 2**31 - 2)):
        ids = [flatten_axes(x, axes) for x, axes in parts]
        bound, coordinates = math.prod(bounds), None
    else:
        dtype = np.result_type(*(x.indices.dtype for x, _ in parts))
        keys = jnp.concatenate([pick_axes(x, axes).astype(dtype) for x, axes in parts])
        groups = group(keys, bounds)
        ends = np.cumsum([x.capacity for x, _ in parts[:-1]], dtype=int)
        ids = jnp.split(groups.numbers_by_slot(), ends)
        bound, coordinates = keys.shape[0], groups.distinct_keys()
    masked = [jnp.where(x.entry_mask(), i, PADDING) for (x, _), i in zip(parts, ids, strict=True)]
    return _Numbers([i.astype(np.int32) for i in masked], bound, coordinates)


def _pattern(x: SparseTensor, rows: _Numbers, cols: _Numbers) -> Pattern:
    is_own = x.ndim == 2 and rows.coordinates is None and cols.coordinates is None
    is_own &= x.indices.dtype == np.int32
    pattern = pattern_of(x) if is_own else Pattern(rows.ids[0], cols.ids[0])
    return with_rows(pattern, rows.bound, cols.bound)
