"""Finds a tensor's slots by some of their coordinates."""

import math

import numpy as np
from jax import Array

from jsparse._core.aliases import Shape
from jsparse._core.host import (
    is_on_host,
    remembered,
)
from jsparse._core.indexing import all_in_range, take_rows
from jsparse._core.round_sizes import FEW_SLOTS
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.pick.host import pick_slices
from jsparse.ops.tensor.slots import Matches, match, project

_MOST_OFFSETS_PER_SLOT = 4


def find_slots(tensor: SparseTensor, axes: tuple[int, ...], queries: Array) -> Matches:
    """The entries that have each row of `queries` as their coordinates on these axes."""
    if is_on_host():
        return _index_of(tensor, axes).match(np.asarray(queries))
    if tensor.is_prepared and len(axes) == 1:
        offsets, _, order = tensor._compressed[axes[0]]
        starts, ends = (take_rows(x, queries[:, 0]) for x in (offsets[:-1], offsets[1:]))
        return Matches(offsets[:0] if order is None else order, starts, ends - starts)
    keys = project(tensor, axes)
    return match(keys.indices, queries, keys.shape)


def picked_natively(tensor: SparseTensor, axis: int, ids: object) -> SparseTensor | None:
    """On the host: `gather` for a vector of ids that are in range, or None for anything else."""
    if not (isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind == "i"):
        return None
    if (index := _index_of(tensor, (axis,))).offsets is None:
        return None
    indices, values = np.asarray(tensor.indices), np.asarray(tensor.values)
    picked = pick_slices(indices, values, axis, index.offsets[:-1], index.order, ids)
    shape = (*tensor.shape[:axis], len(ids), *tensor.shape[axis + 1 :])
    return None if picked is None else SparseTensor._unchecked(*picked, shape)


def _index_of(tensor: SparseTensor, axes: tuple[int, ...]) -> "_Index":
    """Only the first call on a tensor reads all of its slots."""
    return remembered(tensor.indices, (tensor.shape, axes), lambda: _Index(tensor, axes))


class _Index:
    """On the host: the entries, sorted by their row-major position within some axes."""

    def __init__(self, tensor: SparseTensor, axes: tuple[int, ...]) -> None:
        indices, slots = np.asarray(tensor.indices), max(tensor.capacity, 1)
        self._bounds = tuple(tensor.shape[axis] for axis in axes)
        self._size = math.prod(self._bounds)
        # Python's own integers hold the positions of any shape.
        self._dtype = np.int64 if (self._size + 2) * slots < 2**63 else object
        positions = self._positions(indices, tensor.shape, axes)
        self.order = np.zeros(0, np.int32)
        if (positions[1:] < positions[:-1]).any():  # Far quicker than a stable `argsort`.
            numbered = np.sort(positions * slots + np.arange(slots))
            positions, self.order = numbered // slots, (numbered % slots).astype(np.int32)
        # For each position and two more, the number of entries before it; unless those are many.
        self.offsets = None
        if self._size <= max(_MOST_OFFSETS_PER_SLOT * slots, FEW_SLOTS):
            counts = np.bincount(positions.astype(np.int64), minlength=self._size + 1)
            self.offsets = np.concatenate([[0], counts[:-1], [0]]).cumsum(dtype=np.int32)
        else:
            self._sorted = positions[positions < self._size]

    def match(self, queries: np.ndarray) -> Matches:
        positions = self._positions(queries, self._bounds, tuple(range(len(self._bounds))))
        starts, ends = self._count_before(positions), self._count_before(positions + 1)
        return Matches(self.order, starts, ends - starts)  # type: ignore[arg-type]

    def _count_before(self, positions: np.ndarray) -> np.ndarray:
        if self.offsets is None:
            return self._sorted.searchsorted(positions)
        return self.offsets[positions]

    def _positions(self, indices: np.ndarray, shape: Shape, axes: tuple[int, ...]) -> np.ndarray:
        """Padding comes after the last position."""
        positions = indices[:, axes[0]].astype(self._dtype)
        for axis in axes[1:]:
            positions = positions * shape[axis] + indices[:, axis].astype(self._dtype)
        positions[~all_in_range(indices, shape)] = self._size
        return positions
