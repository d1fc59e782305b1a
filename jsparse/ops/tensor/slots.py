"""Routines on slots that the families of ops share: moving, joining and matching them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, Shape
from jsparse._core.checks import as_dense, as_sparse, is_any_sparse
from jsparse._core.host import converted, is_on_host, on_host, resized_rows, xp
from jsparse._core.indexing import PADDING, padding_unless, take_rows
from jsparse._core.strings import as_strings
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import Groups, group
from jsparse.kernels.products.compressed import owners

# Counts beyond this are taken for too many. It leaves room for float32's rounding below 2**31.
_MOST_COUNTED = 2.1e9
_TOO_MANY = 2**31 - 1


def index_dtype(shape: Sequence[int], *indices: Array) -> np.dtype:
    """The dtype for these indices and for any coordinate in `shape`."""
    longest = max(shape, default=0)
    if longest < 2**31 and all(x.dtype == np.int32 for x in indices):
        return np.dtype(np.int32)
    if longest >= 2**63 or jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"An axis of length {longest} is too long for the indices. Use shorter axes, or turn "
            "on 64-bit mode with jax.config.update('jax_enable_x64', True)."
        )
    return np.dtype(np.int64)


def stack_columns(columns: Sequence[Array], like: Array) -> Array:
    """`[slots, len(columns)]` coordinates. There may be no columns."""
    return xp.stack(columns, axis=1) if columns else like[:, :0]


@on_host
def columns_of(indices: Array) -> list[Array]:
    return [indices[:, axis] for axis in range(indices.shape[1])]


def relocate(
    tensor: SparseTensor, indices: Array, shape: Shape, keep: Array | bool = True
) -> SparseTensor:
    """The entries that `keep` allows, at new coordinates. All other slots become padding."""
    keep = tensor.entry_mask() & keep
    values = xp.where(keep, tensor.values, xp.zeros_like(tensor.values))
    return SparseTensor._unchecked(padding_unless(keep, indices), values, shape)


def project(tensor: SparseTensor, axes: Sequence[int], keep: Array | bool = True) -> SparseTensor:
    """Keeps only the coordinates on these axes, so entries may come to share theirs."""
    indices = stack_columns([tensor.indices[:, axis] for axis in axes], tensor.indices)
    return relocate(tensor, indices, tuple(tensor.shape[axis] for axis in axes), keep)


def join_slots(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """The slots of tensors of one shape, end to end."""
    indices = join_indices([tensor.indices for tensor in tensors])
    dtype = jnp.result_type(*(tensor.values for tensor in tensors))
    values = xp.concatenate([converted(tensor.values, dtype) for tensor in tensors])
    return SparseTensor._unchecked(indices, values, tensors[0].shape)


def join_indices(parts: Sequence[Array]) -> Array:
    dtype = index_dtype((), *parts)
    return xp.concatenate([converted(part, dtype) for part in parts])


def sides_of(groups: Groups, split: int) -> tuple[Array, Array]:
    """Whether each group has a slot before `split`, and whether it has one from there on."""
    firsts = groups.first_slots()
    return (firsts >= 0) & (firsts < split), groups.last_slots() >= split


@on_host
def all_coordinates(shape: Shape) -> Array:
    """`[size, rank]`: every position of an array, in row-major order."""
    return xp.indices(shape, np.int32).reshape(len(shape), int(np.prod(shape))).T


def as_slots(value: SparseTensor | ArrayLike, name: str) -> SparseTensor:
    """A tensor as it is, or a dense array with a slot for every element, zeros included."""
    if is_any_sparse(value):
        return as_sparse(value, name)
    strings = as_strings(value)
    dense = as_dense(value, name) if strings is None else strings
    return SparseTensor(all_coordinates(dense.shape), dense.ravel(), dense.shape)


class Matches(NamedTuple):
    """For each of some queries, the slots that it matches, in their order."""

    order: Array  # It may be empty if the slots are in order already.
    starts: Array  # [queries]: where its slots stand in `order`.
    counts: Array  # [queries]

    def slots(self, queries: Array, ranks: Array) -> Array:
        """The slot that is match number `ranks[k]` of `queries[k]`, or -1 if there is none."""
        exists = ranks < take_rows(self.counts, queries)
        positions = jnp.where(exists & (queries >= 0), take_rows(self.starts, queries) + ranks, -1)
        return self._slots_at(positions)

    def pairs(self, size: int) -> tuple[Array, Array]:
        """The query and the slot of the first `size` matches, and -1 once they run out."""
        if not is_on_host():
            queries, ranks = expand_counts(self.counts, size)
            return queries, self.slots(queries, ranks)
        firsts = self.counts.cumsum(dtype=np.int64) - self.counts
        counts = xp.maximum(xp.minimum(self.counts, size - firsts), 0)
        queries = xp.arange(len(counts), dtype=np.int32).repeat(counts)
        positions = (self.starts - firsts).repeat(counts)
        positions += xp.arange(len(positions))
        slots = self._slots_at(positions)
        return resized_rows(queries, size, PADDING), resized_rows(slots, size, PADDING)

    def _slots_at(self, positions: Array) -> Array:
        return positions if self.order.size == 0 else take_rows(self.order, positions, PADDING)


def match(keys: Array, queries: Array, bounds: Shape) -> Matches:
    """Finds each row of `queries` among the rows of `keys`. Padding matches nothing."""
    groups = group(join_indices([keys, queries]), bounds)
    numbers = groups.numbers_by_slot()
    # The sort is stable, so a group's keys come before its queries.
    at = jnp.zeros_like(numbers).at[numbers[: keys.shape[0]]]
    sizes = at.add(1, mode="drop", wrap_negative_indices=False)
    asked = numbers[keys.shape[0] :]
    return Matches(groups.order, take_rows(groups.starts, asked), take_rows(sizes, asked))


def saturated(exact: Array, estimate: Array) -> Array:
    """An int32 count, or the largest int32 where a float estimate shows that it overflowed."""
    return xp.where(estimate < _MOST_COUNTED, exact, _TOO_MANY)


def total_count(counts: Array) -> Array:
    return saturated(counts.sum(dtype=np.int32), counts.astype(np.float32).sum())


def expand_counts(counts: Array, size: int) -> tuple[Array, Array]:
    """Gives item k `counts[k]` of `size` positions in turn.

    Returns each position's item, or -1 once they run out, and its rank within that item.
    """
    ends = saturated(jnp.cumsum(counts, dtype=np.int32), jnp.cumsum(counts.astype(np.float32)))
    items = owners(ends, size)
    ranks = jnp.arange(size, dtype=np.int32) - take_rows(ends, items - 1)
    return jnp.where(items < len(counts), items, PADDING), ranks


def left_packed(rows: Array, bounds: Shape) -> Array:
    """Appends to sorted `[slots, rank]` rows a column that numbers each row's slots from zero."""
    groups = group(rows, bounds)
    ranks = jnp.arange(len(rows), dtype=np.int32) - take_rows(groups.starts, groups.numbers)
    ranks = jnp.where(groups.numbers >= 0, ranks, PADDING)
    return jnp.concatenate([groups.keys, ranks[:, None].astype(rows.dtype)], axis=1)


def longest_row(indices: Array) -> int:
    """The width that concrete, left-packed coordinates need."""
    return int(np.asarray(indices)[:, -1].max(initial=-1)) + 1
