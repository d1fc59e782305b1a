"""Sort and group: orders coordinates and finds the runs of equal ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim

from jsparse._core.aliases import DTypeLike, Shape, Shaped
from jsparse._core.capacity import require_countable
from jsparse._core.dimensions import ceil_div, is_symbolic
from jsparse._core.indexing import PADDING, all_in_range, read_rows, take_rows, write_rows
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel

_SLOTS_PER_BLOCK, _MOST_BLOCKS = 1024, 256
MOST_NATIVE_COLUMNS = 16  # The same limit stands in `sort_key.h`.


class Groups(NamedTuple):
    """Slots in row-major order, ties in their first order, padding last."""

    order: Array  # [slots]: the slot that stands at each sorted position.
    keys: Array  # [slots, columns]: the sorted coordinates; -1 for padding.
    numbers: Array  # [slots]: the group at each sorted position; -1 for padding.
    starts: Array  # [slots + 1]: each group's first position, then the number of entries.
    size: Array  # []: the number of groups.

    def distinct_keys(self) -> Array:
        """`[slots, columns]`: each group's coordinates, then -1."""
        return take_rows(self.keys, self.starts[:-1], PADDING)

    def first_slots(self) -> Array:
        """`[slots]`: each group's first slot, then -1."""
        return self._slots_at(self.starts[:-1])

    def last_slots(self) -> Array:
        """`[slots]`: each group's last slot, then -1."""
        return self._slots_at(self.starts[1:] - 1)

    def numbers_by_slot(self) -> Array:
        """`[slots]`: each slot's group; -1 for padding."""
        return jnp.empty_like(self.numbers).at[self.order].set(self.numbers, unique_indices=True)

    def _slots_at(self, positions: Array) -> Array:
        is_group = jnp.arange(positions.shape[0], dtype=np.int32) < self.size
        return take_rows(self.order, jnp.where(is_group, positions, PADDING), PADDING)


def group(keys: Array, bounds: Shape) -> Groups:
    """Groups `[slots, columns]` coordinates. A slot with one outside `bounds` is padding."""
    require_countable(keys.shape[0])
    if not bounds:  # All coordinates of rank 0 are equal.
        return group(jnp.zeros((keys.shape[0], 1), keys.dtype), (1,))._replace(keys=keys)
    if is_symbolic(*bounds):  # The sort must know its number of bits, so it takes them all.
        keys = jnp.where(all_in_range(keys, bounds)[:, None], keys, PADDING)
        bounds = tuple(np.iinfo(keys.dtype).max if is_symbolic(x) else x for x in bounds)
    return _kernel(keys, bounds=native_bounds(bounds, keys.dtype))


def native_bounds(bounds: Shape, dtype: DTypeLike) -> tuple[int, ...]:
    """The same bounds on keys of `dtype`, in no more bits than those have."""
    return tuple(min(bound, int(np.iinfo(dtype).max) + 1, 2**63 - 1) for bound in bounds)


def is_coalesced(keys: Array, bounds: Shape) -> Array:
    """Whether the entries are distinct, in row-major order, and before any padding."""
    earlier, later = keys[:-1], keys[1:]
    ascends = jnp.zeros(later.shape[0], bool)
    for column in reversed(range(len(bounds))):
        x, y = earlier[:, column], later[:, column]
        ascends = (x < y) | ((x == y) & ascends)
    return (~all_in_range(later, bounds) | (all_in_range(earlier, bounds) & ascends)).all()


def sort_scratch(platform: str, slots: int, other_work: int = 0) -> list[jax.ShapeDtypeStruct]:
    """The further results of a native sort: on a GPU, room for two 64-bit items a slot."""
    if platform != "cuda":
        return []
    # `sorter.cuh` starts a block for each 1,032 further bytes.
    blocks = min_dim(ceil_div(max_dim(slots, other_work), _SLOTS_PER_BLOCK), _MOST_BLOCKS)
    return [jax.ShapeDtypeStruct((2, slots + ceil_div(blocks * 1032, 16), 2), np.uint32)]


def _result_types(keys: Shaped, *, bounds: Shape) -> Groups:
    slots = keys.shape[0]
    shapes = [(slots,), keys.shape, (slots,), (slots + 1,), ()]
    dtypes = [np.int32, keys.dtype, np.int32, np.int32, np.int32]
    return Groups._make(map(jax.ShapeDtypeStruct, shapes, dtypes))


def _sort_words(keys: Array, bounds: Shape) -> list[Array]:
    """The coordinates in as few unsigned words as hold them, least significant first."""
    dtype = np.dtype(f"uint{8 * keys.dtype.itemsize}")
    largest = np.iinfo(dtype).max  # It stands for padding, which so sorts last.
    words: list[Array] = []
    used = largest + 1
    for column, bound in reversed(list(zip(keys.astype(dtype).T, bounds, strict=True))):
        if used * max(bound, 1) > largest:
            words.append(column)
            used = max(bound, 1)
        else:
            words[-1] += column * dtype.type(used)
            used *= max(bound, 1)
    return [jnp.where(keys[:, 0] < 0, dtype.type(largest), word) for word in words]


def _sort(platform: str, keys: Array, bounds: Shape) -> tuple[Array, Array]:
    """The stable order of keys whose padding is -1, and the keys in that order."""
    words, positions = _sort_words(keys, bounds), jnp.arange(keys.shape[0], dtype=np.int32)
    if platform == "cuda":  # XLA's radix sort takes one key. More would get its bitonic sort.
        top, order = lax.sort([words[0], positions], num_keys=1)
        for word in words[1:]:
            order = read_rows(order, lax.sort([read_rows(word, order), positions], num_keys=1)[1])
    else:
        top, *_, order = lax.sort([*words[::-1], positions], num_keys=len(words))
    return order, top.astype(keys.dtype)[:, None] if len(bounds) == 1 else take_rows(keys, order)


def group_with_xla(platform: str, keys: Array, *, bounds: Shape) -> Groups:
    slots = keys.shape[0]
    positions = jnp.arange(slots, dtype=np.int32)
    keys = jnp.where(all_in_range(keys, bounds)[:, None], keys, PADDING)
    order, keys = _sort(platform, keys, bounds)
    is_entry = keys[:, 0] >= 0
    is_first = is_entry & ((positions == 0) | (keys != jnp.roll(keys, 1, axis=0)).any(axis=1))
    numbers = jnp.where(is_entry, jnp.cumsum(is_first, dtype=np.int32) - 1, PADDING)
    starts = jnp.full(slots + 1, is_entry.sum(dtype=np.int32))
    starts = write_rows(starts, jnp.where(is_first, numbers, PADDING), positions)
    return Groups(order, keys, numbers, starts, is_first.sum(dtype=np.int32))


def group_natively(platform: str, keys: Array, *, bounds: Shape) -> Groups:
    if keys.shape[0] == 0 or len(bounds) > MOST_NATIVE_COLUMNS:
        return group_with_xla(platform, keys, bounds=bounds)
    types = jax.tree.leaves(_result_types(keys, bounds=bounds))
    results = [*types, *sort_scratch(platform, keys.shape[0])]
    groups = call_native(platform, "group", results, keys, bounds=np.array(bounds, np.int64))
    return Groups(*groups[: len(types)])


_kernel = Kernel("group", result_types=_result_types, xla=group_with_xla, native=group_natively)
