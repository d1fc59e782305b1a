"""A row for each 64-bit key, given out inside the training step."""

import dataclasses
import functools
from typing import TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray
from jsparse._core.checks import as_size, require_choice
from jsparse._core.keys import PADDING_WORD, HostKeys, has_type_of_keys, integers_of_keys, is_key
from jsparse._core.mesh import split_like, whole
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.keys.admit import MOST_SIGHTINGS
from jsparse.tables.key_shards import Evict, KeyShards, KeyState
from jsparse.tables.stacks import Stack

Keys: TypeAlias = AnyArray | SparseTensor

# With this many, a row plus a batch's slots still fits in an int32.
_MOST_ROWS = 2**30


@dataclasses.dataclass(frozen=True)
class KeyIndex:
    """A hash table that gives each key a row of its own. Its state is a pytree of arrays.

    Keys come from `jsparse.io.as_keys`. A key keeps its row until it is evicted, and the rows are
    given out in order. Results depend only on the batches of keys and their order, not on the
    kernels or the threads.

    The state takes 24 bytes a row, to which "lfu" adds 4 and `admit_after` adds 8. At most 134
    million keys wait for a row. One of them is mistaken for another once in two million tries, or
    once in 8,000 if `admit_after` is above 255. Evictions are chosen among at least eight times as
    many rows as are needed. If a batch has more distinct keys than there are rows, the last new
    ones are refused.

    Args:
        capacity: The number of rows, at most 2^30.
        admit_after: A key gets a row in the batch in which it occurs for this many times in all, at
            most 65,535. The counts of about `2 * capacity` waiting keys are kept, and the oldest
            are forgotten.
        evict: Which keys lose their rows when all are taken: "lru", those that were seen longest
            ago; "lfu", those that were seen least often since they got their row; or None, so that
            new keys get none. The choice is made in a sample of the rows, and never falls on a key
            of the same batch.

    Examples:
        >>> index = jsparse.tables.KeyIndex(1000)
        >>> keys = jsparse.io.as_keys([2**40, 7, 2**40, -1])
        >>> rows, is_new, state = index.assign(index.init(), keys)
        >>> rows.tolist(), is_new.tolist(), int(state.size)
        ([0, 1, 0, -1], [True, True, True, False], 2)
        >>> index.find(state, jsparse.io.as_keys([7, 8])).tolist()
        [1, -1]
    """

    capacity: int
    _: dataclasses.KW_ONLY
    admit_after: int = 1
    evict: Evict = "lru"

    def __post_init__(self) -> None:
        for field, most in [("capacity", _MOST_ROWS), ("admit_after", MOST_SIGHTINGS)]:
            vars(self)[field] = value = as_size(getattr(self, field), field)
            if not 1 <= value <= most:
                raise ValueError(f"`{field}` is {value}, but must be from 1 to {most:,}.")
        require_choice(self.evict, ("lru", "lfu", None), "evict")

    def init(self, keys: AnyArray | None = None) -> KeyState:
        """An empty state, or one in which these distinct `keys` have the first rows, in order."""
        if keys is None:
            return self._shards.init()
        keys = distinct_keys(keys, self.capacity)
        seen = np.ones(len(keys), np.uint32)
        parts = {"size": len(keys), "admissions": len(keys), "evictions": 0, "refusals": 0}
        by_row = {"keys": keys, "last_seen": seen, "counts": seen}
        return self._shards.restored(parts | {"clock": 1, "hand": 0} | by_row)

    @overload
    def assign(self, state: KeyState, keys: AnyArray) -> tuple[Array, Array, KeyState]: ...
    @overload
    def assign(
        self, state: KeyState, keys: SparseTensor
    ) -> tuple[SparseTensor, SparseTensor, KeyState]: ...
    def assign(self, state: KeyState, keys: Keys) -> tuple[object, object, KeyState]:
        """Finds the keys, and admits those that are due. Returns `(rows, is_new, state)`.

        `rows` is -1 for padding and for a key that has no row. `is_new` marks every place of a key
        that got its row in this call: that row still holds what its former key left. For a tensor
        of keys, both are tensors with its slots. The update is in place only inside a `jit` that
        donates the state.
        """
        self._require_own(state)
        return _assign(self._shards, state, checked_keys(keys, "keys"))

    @overload
    def find(self, state: KeyState, keys: AnyArray) -> Array: ...
    @overload
    def find(self, state: KeyState, keys: SparseTensor) -> SparseTensor: ...
    def find(self, state: KeyState, keys: Keys) -> Array | SparseTensor:
        """Each key's row, or -1. It admits nothing, and does not count as seeing the keys."""
        self._require_own(state)
        return _find(self._shards, state, checked_keys(keys, "keys"))

    def keys(self, state: KeyState) -> np.ndarray:
        """`[state.size, 2]`: the key of each row that has one, on the host."""
        self._require_own(state)
        return np.array(np.asarray(state.chains.entries)[: int(state.size), :2]).view(HostKeys)

    @functools.cached_property
    def _shards(self) -> KeyShards:
        return KeyShards(Stack(("keys",), (self.capacity,), None, ()), self.admit_after, self.evict)

    def _require_own(self, state: object) -> None:
        if not isinstance(state, KeyState):
            raise TypeError(
                f"`state` is a {type(state).__name__}, but must be a KeyState. Make it with "
                "`init`, and pass (state, keys) in that order."
            )
        if _types(state) != _types_of_state(self._shards):
            raise ValueError(
                f"`state` has {len(state.chains.entries)} rows, and is not one of {self}. Make it "
                "with this index's `init`, or carry it over with jsparse.tables.grow."
            )


@jax.jit(static_argnums=0)
def _assign(shards: KeyShards, state: KeyState, keys: Keys) -> tuple[Keys, Keys, KeyState]:
    assigned, state = shards.assign(state, flat_keys(keys))
    return in_places_of(keys, assigned.rows), in_places_of(keys, assigned.is_new), state


@jax.jit(static_argnums=0)
def _find(shards: KeyShards, state: KeyState, keys: Keys) -> Keys:
    return in_places_of(keys, shards.find(state, flat_keys(keys)))


def _types(state: KeyState) -> list[object]:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(state)]


@functools.cache
def _types_of_state(shards: KeyShards) -> list[object]:
    return _types(jax.eval_shape(shards.init))


def shards_of(state: KeyState) -> KeyShards:
    """An index whose states have this one's shapes."""
    admit_after = 1 if state.sightings is None else 2
    evict: Evict = "lru" if state.chains.counts is None else "lfu"
    return KeyIndex(len(state.chains.entries), admit_after=admit_after, evict=evict)._shards


def as_key_index(keyed: object, capacity: int) -> KeyIndex | None:
    """What the option `keyed` of a table with this many rows stands for."""
    if isinstance(keyed, bool):
        return KeyIndex(capacity) if keyed else None
    if not isinstance(keyed, KeyIndex) or keyed.capacity != capacity:
        raise ValueError(
            f"`keyed` is {keyed!r}, but must be True, False, or a KeyIndex with a capacity of "
            f"{capacity}, the table's number of rows."
        )
    return keyed


def checked_keys(keys: object, name: str) -> Keys:
    if isinstance(keys, SparseTensor) and keys._holds_keys and not keys._is_batch:
        return keys
    if isinstance(keys, Array | np.ndarray) and has_type_of_keys(keys):
        return keys
    found = f"{keys.dtype}{list(keys.shape)}" if hasattr(keys, "dtype") else type(keys).__name__  # type: ignore[attr-defined]
    raise TypeError(
        f"`{name}` is {found}, but must hold keys, which are uint32[..., 2]. Make them with "
        "jsparse.io.as_keys, outside jit, which would cut 64-bit ids to 32 bits."
    )


def distinct_keys(keys: object, capacity: int) -> np.ndarray:
    """A list of keys on the host, each of which is to have a row."""
    keys = checked_keys(keys, "keys")
    if isinstance(keys, SparseTensor) or keys.ndim != 2 or len(keys) > capacity:
        raise ValueError(
            f"`keys` has shape {keys.shape}, but must be an array [count, 2] of at most {capacity} "
            "keys, the number of rows."
        )
    integers = np.sort(integers_of_keys(keys := np.asarray(keys)).view(np.int64))
    if len(repeated := integers[1:][integers[1:] == integers[:-1]]):
        raise ValueError(f"`keys` holds {repeated[0]} twice, but a key has one row. Drop one.")
    if not is_key(keys).all():
        raise ValueError("`keys` holds -1 or a null, which is padding and has no row. Drop it.")
    return keys


def flat_keys(keys: Keys) -> Array:
    """`[slots, 2]`, whole on every device, with padding for a tensor's unused slots."""
    if isinstance(keys, SparseTensor):
        keys = whole(keys)
        return jnp.where(keys.entry_mask()[:, None], keys.values, PADDING_WORD)
    return whole(jnp.asarray(keys)).reshape(-1, 2)


def in_places_of(keys: Keys, values: Array) -> Array | SparseTensor:
    """One value for each of `flat_keys`, arranged and sharded like the keys."""
    if isinstance(keys, SparseTensor):
        return keys.with_values(split_like(values, jnp.asarray(keys.values)))
    values = values.reshape(keys.shape[:-1])
    return split_like(values, jnp.asarray(keys)) if values.ndim else values
