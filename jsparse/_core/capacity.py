"""Sizing results whose size depends on data."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim, min_dim

from jsparse._core.checks import as_size
from jsparse._core.dimensions import exceeds
from jsparse._core.failures import OnError, guard, require_on_error
from jsparse._core.host import is_on_host, on_host, resized_rows, xp
from jsparse._core.indexing import PADDING, is_concrete, take_rows
from jsparse._core.known_patterns import is_under_jit, keeps_patterns
from jsparse._core.round_sizes import FEW_SLOTS
from jsparse._core.slices import IndexedSlices
from jsparse._core.tensor import SparseTensor

Sparse = TypeVar("Sparse", SparseTensor, IndexedSlices)

MOST_SLOTS = 2**31 - 2


def require_countable(slots: int) -> None:
    """The kernels number slots with int32."""
    if exceeds(slots, MOST_SLOTS):
        raise ValueError(
            f"An op takes fewer than 2**31 - 1 slots, but got {slots}. Split the input."
        )


def true_positions(mask: Array, size: int) -> Array:
    """The first `size` positions at which the vector `mask` is true, then -1."""
    if is_on_host():
        return resized_rows(xp.flatnonzero(mask).astype(np.int32), size, PADDING)
    targets = jnp.where(mask, jnp.cumsum(mask, dtype=np.int32) - 1, size)
    positions = jnp.arange(mask.shape[0], dtype=np.int32)
    return jnp.full(size, PADDING, np.int32).at[targets].set(positions, mode="drop")


def take_slots(tensor: SparseTensor, slots: Array) -> SparseTensor:
    """A tensor of these slots, with padding for -1."""
    indices, values = take_rows(tensor.indices, slots, PADDING), take_rows(tensor.values, slots)
    return SparseTensor._unchecked(indices, values, tensor.shape)


@on_host
@keeps_patterns
@jax.jit
def compact(tensor: SparseTensor, keep: Array | None = None) -> tuple[SparseTensor, Array]:
    """Moves the entries that `keep` allows to the front, in order, and counts them.

    On the host no padding is left behind them.
    """
    keep = tensor.entry_mask() if keep is None else tensor.entry_mask() & keep
    count = keep.sum(dtype=np.int32)
    slots = true_positions(keep, int(count) if is_on_host() else tensor.capacity)
    return take_slots(tensor, slots), count


@jax.jit
def repadded(tensor: SparseTensor, is_entry: Array) -> tuple[SparseTensor, Array]:
    """Moves the entries, in order, to the slots that `is_entry` marks.

    Also returns whether they fill exactly those. With this, a pattern that was analysed outside
    `jit` serves under it too, where the same ops leave more padding.
    """
    own = true_positions(tensor.entry_mask(), len(is_entry))
    ranks = jnp.where(is_entry, jnp.cumsum(is_entry, dtype=np.int32) - 1, PADDING)
    fits = tensor.count_entries() == is_entry.sum(dtype=np.int32)
    return take_slots(tensor, jnp.where(fits, take_rows(own, ranks, PADDING), PADDING)), fits


def choose_capacity(count: Array | int, bound: int, capacity: int | None) -> int:
    """What was asked for; otherwise the exact `count` outside `jit`, and the safe `bound` in it."""
    if capacity is not None:
        return as_size(capacity, "capacity")
    return int(count) if is_exact(count) else bound


def is_exact(decider: Array | int) -> bool:
    """Whether a size that this array decides is exact.

    Under `jit` none is, even for concrete patterns, so that branches and carries agree in size.
    """
    return is_concrete(decider) and not is_under_jit()


def choose_expanded_capacity(count: Array, distinct: int, bound: int, capacity: int | None) -> int:
    """Like `choose_capacity`, for ops whose `bound` is a product of capacities.

    Only repeated coordinates can take the count past `distinct`, which is far smaller.
    """
    size = choose_capacity(count, min_dim(bound, max_dim(distinct, FEW_SLOTS)), capacity)
    if exceeds(size, MOST_SLOTS):
        raise ValueError(
            f"The result may need {size} slots or more, but the limit is {MOST_SLOTS}. "
            "Pass a smaller capacity=, or split the input."
        )
    return size


def guard_overflow(result: Sparse, count: Array | int, bound: int, on_error: OnError) -> Sparse:
    """Reports if `result` should hold `count` entries, at most `bound`, but has too few slots."""
    require_on_error(on_error)
    capacity = result.capacity
    is_safe = capacity == bound or exceeds(capacity, bound)
    if is_safe or (is_concrete(count) and exceeds(capacity + 1, int(count))):
        return result

    def message(needed: np.ndarray) -> str:
        return (
            f"The result has {needed} entries, but its capacity is {capacity}. "
            f"Pass capacity={needed} or more."
        )

    return guard(result, jnp.asarray(count) > capacity, on_error, message, count)


def fit(
    tensor: SparseTensor,
    count: Array | int,
    capacity: int | None,
    on_error: OnError = "raise",
    bound: int | None = None,
) -> SparseTensor:
    """Sizes a result whose `count` entries come before its padding; see `choose_capacity`."""
    bound = tensor.capacity if bound is None else min_dim(bound, tensor.capacity)
    size = choose_capacity(count, bound, capacity)
    result = tensor if size == tensor.capacity else _resize(tensor, size)
    return guard_overflow(result, count, bound, on_error)


@on_host
@keeps_patterns
@jax.jit(static_argnames="capacity")
def _resize(tensor: SparseTensor, capacity: int) -> SparseTensor:
    indices = resized_rows(tensor.indices, capacity, PADDING)
    return SparseTensor._unchecked(indices, resized_rows(tensor.values, capacity), tensor.shape)
