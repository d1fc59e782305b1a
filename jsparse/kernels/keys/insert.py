"""Gives rows to new keys: first those that are free, and then those of the stalest keys.

Eviction looks at a window of the rows, eight for each that it needs. The rows are cut into stripes,
and a hand moves along all stripes at once, a few rows a *turn*. So the window is a fair sample,
although neighbouring rows were filled at the same time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shaped
from jsparse._core.capacity import true_positions
from jsparse._core.dimensions import ceil_div
from jsparse._core.indexing import PADDING, read_rows, take_rows, write_rows
from jsparse._core.keys import is_key
from jsparse.kernels.keys.chains import COUNT, LAST_SEEN, MOST_COUNT, Chains, linked, unlinked
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel, types_of

# The same stand in `victims.h`.
_STRIPES, _RUN, _CANDIDATES = 256, 16, 8
_TURN = _STRIPES * _RUN


class Room(NamedTuple):
    """Scalars. `insert.cc` reads them in this order."""

    size: Array  # The rows below this have keys.
    capacity: Array  # Those from here on are never used.
    hits: Array  # At least the number of rows that this batch has seen.
    hand: Array  # The turn at which the window starts.
    length: Array  # The keys from here on are ignored, as is padding.


class Inserted(NamedTuple):
    rows: Array  # [slots]: each key's row, or -1.
    added: Array  # []: the number of keys that got a free row.
    evicted: Array  # []: the number that got another key's.
    turns: Array  # []: how far the hand is to move.


def count_turns(rows: int) -> int:
    """After this many turns the hand is back where it was."""
    return ceil_div(rows, _TURN)


def insert(
    chains: Chains, keys: Array, occurrences: Array, room: Room, clock: Array, evicts: bool
) -> tuple[Chains, Inserted]:
    """Adds distinct keys that have no row. Those that were last seen at `clock` stay."""
    return _kernel(chains, keys, occurrences, jnp.stack(room), clock, evicts=evicts)


def _result_types(
    chains: Chains, keys: Shaped, occurrences: Shaped, room: Shaped, clock: Shaped, *, evicts: bool
) -> tuple[Chains, Inserted]:
    return types_of(chains), Inserted._make([types_of(occurrences), COUNT, COUNT, COUNT])


def _window_turns(wanted: Array, hits: Array, rows: int) -> Array:
    """It holds enough rows that the batch has not seen. The last turn may pass the last row."""
    turns = jnp.maximum(-(-wanted // (_TURN // _CANDIDATES)), -(-(wanted + hits) // _TURN)) + 1
    return jnp.where(wanted > 0, jnp.minimum(turns, count_turns(rows)), 0)


def _staleness(chains: Chains, rows: Array, clock: Array) -> Array:
    """The higher, the sooner a row is evicted. It is 0 for one that this batch has seen."""
    ages = clock - read_rows(chains.entries, rows)[:, LAST_SEEN]
    if chains.counts is None:
        return ages
    rarity = MOST_COUNT - jnp.minimum(read_rows(chains.counts, rows), MOST_COUNT)
    return jnp.where(ages > 0, rarity << np.uint32(16) | jnp.minimum(ages, MOST_COUNT), 0)


def _largest(values: Array, count: Array) -> Array:
    """Marks the `count` largest, but no zero. Of equal ones the last are taken."""

    def raised(bit: Array, threshold: Array) -> Array:
        higher = threshold | np.uint32(1 << 31) >> bit.astype(np.uint32)
        return jnp.where((values >= higher).sum(dtype=np.int32) >= count, higher, threshold)

    threshold = jnp.maximum(lax.fori_loop(0, 32, raised, np.uint32(0)), 1)
    surplus, is_tie = (values >= threshold).sum(dtype=np.int32) - count, values == threshold
    return (values > threshold) | (is_tie & (jnp.cumsum(is_tie, dtype=np.int32) > surplus))


def _victims(
    chains: Chains, wanted: Array, slots: int, room: Room, clock: Array
) -> tuple[Array, Array]:
    """`[slots]` rows to evict, then -1; and the window's turns."""
    all_turns = count_turns(len(chains.entries))
    turns = _window_turns(wanted, room.hits, len(chains.entries))
    most_turns = min(count_turns(slots * _CANDIDATES) + 1, all_turns)
    stripe, turn, place = jnp.indices((_STRIPES, most_turns, _RUN), np.int32).reshape(3, -1)
    rows = (stripe * all_turns + (room.hand + turn) % all_turns) * _RUN + place
    staleness = jnp.where((turn < turns) & (rows < room.size), _staleness(chains, rows, clock), 0)
    return take_rows(rows, true_positions(_largest(staleness, wanted), slots), PADDING), turns


def _with_xla(
    platform: str,
    chains: Chains,
    keys: Array,
    occurrences: Array,
    scalars: Array,
    clock: Array,
    *,
    evicts: bool,
) -> tuple[Chains, Inserted]:
    room, turns = Room(*scalars), jnp.zeros((), np.int32)
    is_new = is_key(keys) & (jnp.arange(len(keys), dtype=np.int32) < room.length)
    rows = room.size + jnp.cumsum(is_new, dtype=np.int32) - 1
    victims, wanted = jnp.full_like(rows, PADDING), jnp.maximum(rows[-1] + 1 - room.capacity, 0)
    added = rows[-1] + 1 - room.size - wanted
    if evicts:
        victims, turns = _victims(chains, wanted, len(keys), room, clock)
        chains = unlinked(chains, victims)
    rows = jnp.where(rows < room.capacity, rows, take_rows(victims, rows - room.capacity, PADDING))
    rows = jnp.where(is_new, rows, PADDING)
    if chains.counts is not None:
        counts = jnp.minimum(occurrences.astype(np.uint32), MOST_COUNT)
        chains = chains._replace(counts=write_rows(chains.counts, rows, counts))
    inserted = Inserted(rows, added, (victims >= 0).sum(dtype=np.int32), turns)
    return linked(chains, rows, keys, jnp.full(len(keys), clock)), inserted


def _natively(
    platform: str, chains: Chains, *operands: Array, evicts: bool
) -> tuple[Chains, Inserted]:
    given = chains._replace(counts=jnp.zeros(0, np.uint32)) if chains.counts is None else chains
    results = jax.tree.leaves(_result_types(given, *operands, evicts=evicts))
    in_place = {0: 0, 1: 1, 2: 2}
    entries, heads, counts, *inserted = call_native(
        platform, "insert_keys", results, *given, *operands, aliases=in_place, evicts=evicts
    )
    return Chains(entries, heads, None if chains.counts is None else counts), Inserted(*inserted)


_kernel = Kernel(
    "insert_keys", result_types=_result_types, xla=_with_xla, native=_natively, platforms=("cpu",)
)
