"""The steps of a key index, on one device or with each shard holding the keys of its own rows.

Every shard looks for every key. New keys are dealt out in turn, so that the rows are given out in
order on any mesh, no shard fills before the others, and a key keeps its row on another mesh.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax

from jsparse._core.aliases import AnyArray, PyTree, SameTree
from jsparse._core.indexing import PADDING, is_concrete, take_rows
from jsparse._core.keys import PADDING_WORD
from jsparse._core.mesh import on_each_device, spec_of
from jsparse.kernels.keys.admit import SET_LENGTH, admit
from jsparse.kernels.keys.chains import LAST_SEEN, Chains, count_buckets, linked
from jsparse.kernels.keys.find import find, touch
from jsparse.kernels.keys.insert import Room, count_turns, insert
from jsparse.tables.stacks import Stack, stack_of, table_of, zeros_on

Evict: TypeAlias = Literal["lru", "lfu"] | None

# Keys that wait for a row are counted in sets. Every device holds all sets, hence the upper bound.
_ROWS_PER_SET, _FEWEST_SETS, _MOST_SETS = 4, 256, 2**24


class KeyState(NamedTuple):
    """The state of a `KeyIndex`. Checkpoints store its field names.

    Read `size` and the three totals, and treat the other fields as private. The totals are uint32,
    and start again from 0 after 2^32 - 1.
    """

    size: Array
    """The number of keys that have a row. They have the rows below this."""
    admissions: Array
    """How often a key has got a row."""
    evictions: Array
    """How often a key has lost its row."""
    refusals: Array
    """How often a key was due a row, and there was no room. It counts once in a batch."""
    clock: Array
    """The number of batches."""
    hand: Array
    """Where the next search for rows to evict starts."""
    chains: Chains
    """The hash table. Read its keys with `KeyIndex.keys`."""
    sightings: Array | None
    """The counts of keys that wait for a row."""


_SCALARS = {
    "size": np.int32,
    **dict.fromkeys(["admissions", "evictions", "refusals", "clock"], np.uint32),
    "hand": np.int32,
}


class Assignment(NamedTuple):
    rows: Array  # [slots]: -1 for a key without one.
    is_new: Array  # [slots]
    new_keys: Array  # [slots, 2]: distinct keys, among them those that have just got a row.
    new_rows: Array  # [slots]: that row, or -1.


@dataclasses.dataclass(frozen=True)
class KeyShards:
    """A key index for the one table of `stack`. Its rows are that table's ids."""

    stack: Stack
    admit_after: int
    evict: Evict

    @property
    def capacity(self) -> int:
        return self.stack.sizes[0]

    def init(self) -> KeyState:
        stack, zeros = self.stack, zeros_on(self.stack.sharding)
        buckets = stack.num_shards * count_buckets(stack.height // stack.num_shards)
        counts = zeros((stack.height,), np.uint32) if self.evict == "lfu" else None
        chains = Chains(zeros((stack.height, 4), np.uint32), zeros((buckets,), np.uint32), counts)
        zeros = zeros_on(self.whole)
        sightings = zeros(self._sightings_shape, np.uint32) if self.admit_after > 1 else None
        scalars = {name: zeros((), dtype) for name, dtype in _SCALARS.items()}
        return KeyState(**scalars, chains=chains, sightings=sightings)

    @functools.partial(jax.jit, static_argnums=0)
    def find(self, state: KeyState, keys: Array) -> Array:
        """The rows of `[slots, 2]` keys, which are whole on every device."""
        if keys.shape[0] == 0:
            return jnp.zeros(0, np.int32)
        return self._on_shards(lambda x, keys: self._joined(find(x.chains, keys)), P(), state, keys)

    @functools.partial(jax.jit, static_argnums=0)
    def assign(self, state: KeyState, keys: Array) -> tuple[Assignment, KeyState]:
        if not len(keys):
            rows = jnp.zeros(0, np.int32)
            return Assignment(rows, rows < 0, keys, rows), state
        return self._on_shards(self._assign_on_shard, (P(), self._specs), state, keys)

    def _assign_on_shard(self, state: KeyState, keys: Array) -> tuple[Assignment, KeyState]:
        clock = jnp.maximum(state.clock + 1, 1)  # 0 marks a row that is leaving its chain.
        chains, own_rows, hits = touch(state.chains, keys, clock)
        rows = self._joined(own_rows)
        counted = state.sightings if self.admit_after > 1 else None
        sightings, due = admit(counted, keys, rows, self.admit_after)
        room = Room(self._share(state.size), self._share(self.capacity), hits, state.hand, due.size)
        own_keys, evicts = self._dealt(due.keys, state), self.evict is not None
        chains, own = insert(chains, own_keys, due.occurrences, room, clock, evicts)
        new_rows, (added, evicted) = self._joined(own.rows), self._total((own.added, own.evicted))
        state = KeyState(
            size=state.size + added,
            admissions=state.admissions + (added + evicted).astype(np.uint32),
            evictions=state.evictions + evicted.astype(np.uint32),
            refusals=state.refusals + (due.size - added - evicted).astype(np.uint32),
            clock=clock,
            hand=(state.hand + self._largest(own.turns)) % count_turns(len(chains.entries)),
            chains=chains,
            sightings=state.sightings if counted is None else sightings,
        )
        placed = take_rows(new_rows, due.numbers, PADDING)
        return Assignment(jnp.maximum(rows, placed), placed >= 0, due.keys, new_rows), state

    def portable(self, state: KeyState) -> dict[str, PyTree]:
        """The state without its chains, in a form that does not depend on the mesh."""
        (name,), (entries, _, counts) = self.stack.names, state.chains
        by_row = jax.eval_shape(_columns, entries) if _is_type(entries) else _columns(entries)
        by_row |= {} if counts is None else {"counts": counts}
        whole = {x: getattr(state, x) for x in (*_SCALARS, "sightings")}
        return {key: table_of(self.stack, name, x) for key, x in by_row.items()} | {
            key: self.as_whole(x) for key, x in whole.items() if x is not None
        }

    def restored(self, parts: Mapping[str, PyTree]) -> KeyState:
        """The inverse of `portable`. The parts may come from an index of a smaller capacity."""
        if is_concrete(size := parts["size"]) and int(size) > self.capacity:
            raise ValueError(
                f"Table {self.stack.names[0]!r} has {int(size)} keys, but now a capacity of "
                f"{self.capacity}. Give it at least as many rows as it has keys."
            )

        def by_row(x: AnyArray) -> Array:
            if len(x) < self.capacity:
                x = np.pad(x, [(0, self.capacity - len(x))] + [(0, 0)] * (x.ndim - 1))
            model = jax.ShapeDtypeStruct((self.stack.height, *x.shape[1:]), np.uint32)
            return stack_of(self.stack, model, x)

        scalars: PyTree = {name: self.copied(parts[name], x) for name, x in _SCALARS.items()}
        state = self.init()._replace(**scalars)
        # Another number of sets would put the counts where no key looks for them.
        has_same_sets = np.shape(parts.get("sightings", 0)) == self._sightings_shape
        if state.sightings is not None and has_same_sets:
            state = state._replace(sightings=self.copied(parts["sightings"], np.uint32))
        if state.chains.counts is not None and "counts" in parts:
            state = state._replace(chains=state.chains._replace(counts=by_row(parts["counts"])))
        return self._with_chains(state, by_row(parts["keys"]), by_row(parts["last_seen"]))

    def on_host(self, size: int, entries: np.ndarray, heads: np.ndarray) -> KeyState:
        """A state without a mesh around these chains, whose keys have no history."""
        numbers = {"size": size, "admissions": size, "clock": 1}
        scalars: PyTree = {name: np.array(numbers.get(name, 0), x) for name, x in _SCALARS.items()}
        counts = np.zeros(self.capacity, np.uint32) if self.evict == "lfu" else None
        sightings = np.zeros(self._sightings_shape, np.uint32) if self.admit_after > 1 else None
        arrays: PyTree = (entries, heads, counts, sightings)
        return KeyState(**scalars, chains=Chains(*arrays[:3]), sightings=arrays[3])

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def _with_chains(self, state: KeyState, keys: Array, last_seen: Array) -> KeyState:
        def link(state: KeyState, keys: Array, last_seen: Array) -> KeyState:
            rows = jnp.arange(len(keys), dtype=np.int32)
            rows = jnp.where(rows < self._share(state.size), rows, PADDING)
            return state._replace(chains=linked(state.chains, rows, keys, last_seen))

        split = spec_of(self.stack.axes)
        return self._on_shards(link, self._specs, state, keys, last_seen, specs=split)

    @property
    def whole(self) -> NamedSharding | None:
        """The sharding of what every device has all of."""
        return None if self.stack.mesh is None else NamedSharding(self.stack.mesh, P())

    def as_whole(self, x: Array) -> Array | jax.ShapeDtypeStruct:
        """An array as it is, and a type with the sharding that Orbax should restore it to."""
        if not _is_type(x):
            return x
        sharding = table_of(self.stack, self.stack.names[0], jax.ShapeDtypeStruct((), x.dtype))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding.sharding)

    def copied(self, x: PyTree, dtype: PyTree) -> Array:
        """A copy on every device, which a step may donate."""
        return jax.device_put(np.array(x, dtype) if is_concrete(x) else x.astype(dtype), self.whole)

    @property
    def _sightings_shape(self) -> tuple[int, int]:
        return min(max(self.capacity // _ROWS_PER_SET, _FEWEST_SETS), _MOST_SETS), SET_LENGTH

    @property
    def _specs(self) -> KeyState:
        specs = dict.fromkeys(KeyState._fields, P()) | {"chains": spec_of(self.stack.axes)}
        return KeyState(**cast(PyTree, specs))

    def _on_shards(
        self,
        function: Callable[..., SameTree],
        result_specs: PyTree,
        state: KeyState,
        *others: Array,
        specs: P = P(),  # noqa: B008
    ) -> SameTree:
        if self.stack.mesh is None:
            return function(state, *others)
        all_specs = (self._specs, *[specs] * len(others))
        return on_each_device(function, all_specs, result_specs, state, *others)

    def _shard(self) -> Array:
        return lax.axis_index(self.stack.axes) if self.stack.axes else jnp.zeros((), np.int32)

    def _share(self, count: Array | int) -> Array:
        """How many of the rows below `count` are this shard's."""
        return (count - self._shard() + self.stack.num_shards - 1) // self.stack.num_shards

    def _largest(self, x: Array) -> Array:
        return lax.pmax(x, self.stack.axes) if self.stack.axes else x

    def _total(self, counts: SameTree) -> SameTree:
        return lax.psum(counts, self.stack.axes) if self.stack.axes else counts

    def _joined(self, own_rows: Array) -> Array:
        """Rows of the table from rows of the shards, of which at most one is not -1."""
        if not self.stack.axes:
            return own_rows
        rows = own_rows * self.stack.num_shards + self._shard()
        return self._largest(jnp.where(own_rows >= 0, rows, PADDING))

    def _dealt(self, keys: Array, state: KeyState) -> Array:
        """Padding in place of the other shards' keys. Evictions too go round the shards."""
        if not self.stack.axes:
            return keys
        shards, rows = self.stack.num_shards, state.size + jnp.arange(len(keys), dtype=np.int32)
        next_to_evict = (state.evictions % shards).astype(np.int32)
        turns = jnp.where(rows < self.capacity, rows, rows - self.capacity + next_to_evict)
        return jnp.where((turns % shards == self._shard())[:, None], keys, PADDING_WORD)


def _is_type(x: object) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct)


def _columns(entries: Array) -> dict[str, Array]:
    return {"keys": entries[:, :2], "last_seen": entries[:, LAST_SEEN]}
