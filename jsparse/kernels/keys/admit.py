"""Which of the keys that have no row are due one.

A key that waits for its row has a word in `sightings`: a tag from its hash, and a count. Its hash
also chooses a set of such words, out of which each newcomer pushes the oldest. So the memory is
bounded, and a count is lost only once many other keys have come.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import Shaped
from jsparse._core.indexing import PADDING, read_rows, take_rows, write_rows
from jsparse._core.keys import is_key
from jsparse.kernels.group.kernel import group
from jsparse.kernels.keys.chains import COUNT, Salt, hashed
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel, types_of

SET_LENGTH = 8  # The same stands in `admit.cc`.
MOST_SIGHTINGS = 0xFFFF


class Due(NamedTuple):
    """The distinct keys that are due a row, in the order in which they first occur."""

    keys: Array  # [slots, 2]: those keys, then anything.
    occurrences: Array  # [slots]: how many slots hold each, then anything.
    numbers: Array  # [slots]: where each slot's key stands among them, or -1.
    size: Array  # []: their number.


def admit(
    sightings: Array | None, keys: Array, rows: Array, admit_after: int
) -> tuple[Array | None, Due]:
    """Counts the keys whose `rows` are -1. Without `sightings`, all of them are due."""
    return _kernel(sightings, keys, rows, admit_after=admit_after)


def _result_types(
    sightings: Shaped | None, keys: Shaped, rows: Shaped, *, admit_after: int
) -> tuple[object, Due]:
    return types_of(sightings), Due._make([*types_of((keys, rows, rows)), COUNT])


def _first_slots(keys: Array, is_wanted: Array) -> tuple[Array, Array]:
    """For each slot, the first one with its key or -1; and in those first ones, their number."""
    # `group` takes columns of 31 bits, so the last bits of both words make a third.
    low, high, one = keys[:, 0], keys[:, 1], np.uint32(1)
    columns = jnp.stack([low >> one, high >> one, (low & one) << one | (high & one)], 1)
    columns = jnp.where(is_wanted[:, None], columns.astype(np.int32), PADDING)
    groups = group(columns, (2**31, 2**31, 4))
    numbers = groups.numbers_by_slot()
    firsts = take_rows(groups.first_slots(), numbers, PADDING)
    is_first = firsts == jnp.arange(len(keys), dtype=np.int32)
    return firsts, jnp.where(is_first, read_rows(jnp.diff(groups.starts), numbers), 0)


def _counted(
    sightings: Array, keys: Array, occurrences: Array, admit_after: int
) -> tuple[Array, Array]:
    """The new sightings, and whether each key that occurs has now been seen often enough."""
    count_bits = np.uint32(0xFF if admit_after <= 0xFF else MOST_SIGHTINGS)
    sets = (hashed(keys, Salt.SET) % np.uint32(len(sightings))).astype(np.int32)
    tags, words = hashed(keys, Salt.TAG) & ~count_bits, read_rows(sightings, sets)
    matches = words & ~count_bits == tags[:, None]
    is_known, places = matches.any(axis=1) & (occurrences > 0), matches.argmax(axis=1)
    is_own = jnp.arange(SET_LENGTH, dtype=places.dtype)[None] == places[:, None]
    earlier = jnp.where(matches & is_own, words & count_bits, 0).sum(axis=1, dtype=np.uint32)
    counts = jnp.minimum(earlier + occurrences.astype(np.uint32), admit_after)
    is_due = (counts == admit_after) & (occurrences > 0)
    known = sightings.at[jnp.where(is_known, sets, len(sightings)), places.astype(np.int32)]
    waiting = jnp.where((occurrences > 0) & ~is_known & ~is_due, sets, PADDING)
    return _pushed(known.max(tags | counts, mode="drop"), waiting, tags | counts), is_due


def _pushed(sightings: Array, sets: Array, words: Array) -> Array:
    """Puts each word in turn at the front of its set. A set of -1 is skipped."""
    groups = group(sets[:, None], (len(sightings),))
    sets, places = groups.distinct_keys()[:, 0], jnp.arange(SET_LENGTH, dtype=np.int32)[None]
    ends, lengths = groups.starts[1:, None], jnp.diff(groups.starts)[:, None]
    new = read_rows(words, read_rows(groups.order, ends - 1 - places))
    old = jnp.take_along_axis(read_rows(sightings, sets), jnp.maximum(places - lengths, 0), 1)
    return write_rows(sightings, sets, jnp.where(places < lengths, new, old))


def _with_xla(
    platform: str, sightings: Array | None, keys: Array, rows: Array, *, admit_after: int
) -> tuple[Array | None, Due]:
    firsts, occurrences = _first_slots(keys, (rows < 0) & is_key(keys))
    is_due = occurrences > 0
    if sightings is not None:
        sightings, is_due = _counted(sightings, keys, occurrences, admit_after)
    numbers = jnp.where(is_due, jnp.cumsum(is_due, dtype=np.int32) - 1, PADDING)
    return sightings, Due(
        write_rows(jnp.zeros_like(keys), numbers, keys),
        write_rows(jnp.zeros_like(occurrences), numbers, occurrences),
        take_rows(numbers, firsts, PADDING),
        is_due.sum(dtype=np.int32),
    )


def _natively(
    platform: str, sightings: Array | None, keys: Array, rows: Array, *, admit_after: int
) -> tuple[Array | None, Due]:
    given = jnp.zeros((0, SET_LENGTH), np.uint32) if sightings is None else sightings
    results = jax.tree.leaves(_result_types(given, keys, rows, admit_after=admit_after))
    operands, threshold = (given, keys, rows), np.int64(admit_after)
    new, *due = call_native(
        platform, "admit_keys", results, *operands, aliases={0: 0}, admit_after=threshold
    )
    return None if sightings is None else new, Due(*due)


_kernel = Kernel(
    "admit_keys", result_types=_result_types, xla=_with_xla, native=_natively, platforms=("cpu",)
)
