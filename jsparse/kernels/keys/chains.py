"""The hash table's arrays. `csrc/keys/chains.h` has the same layout and hashes.

The rows whose keys share a bucket form a chain. A chain always has room, so every row can be used,
and a row never moves. Checkpoints hold these arrays, so the layout and the hashes cannot change.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import SameArray
from jsparse._core.dependencies import after
from jsparse._core.indexing import PADDING, in_range, read_rows, take_rows, write_rows
from jsparse._core.wide_integers import multiply_high
from jsparse.kernels.group.kernel import group
from jsparse.kernels.shared.hashing import scramble

# The columns of `entries`, after the key's two words.
NEXT, LAST_SEEN = 2, 3
MOST_COUNT = np.uint32(0xFFFF)
# The kernels return their own counts, because XLA is slow to sum a vector on a CPU.
COUNT = jax.ShapeDtypeStruct((), np.int32)


class Chains(NamedTuple):
    """A *link* is a row plus one, or 0 at the end of a chain. So zeros are an empty table."""

    entries: Array  # uint32[rows, 4]: a key, the next link, and the clock when it was last seen.
    heads: Array  # uint32[buckets]: each bucket's first link.
    counts: Array | None  # uint32[rows]: how often each key has been seen, up to MOST_COUNT.


class Salt(enum.IntEnum):
    """Each use of a key has a hash of its own."""

    BUCKET = 0x243F6A88
    SET = 0x13198A2E
    TAG = 0x299F31D0
    POOL = 0x452821E6


def hashed(keys: SameArray, salt: Salt) -> SameArray:
    return scramble(keys[:, 0] ^ scramble(keys[:, 1] + np.uint32(salt)))


def count_buckets(rows: int) -> int:
    """With two for each row, most keys are the first of their chain."""
    return min(max(2 * rows, 1), 2**31 - 1)


def buckets_of(keys: SameArray, num_buckets: int) -> SameArray:
    return multiply_high(hashed(keys, Salt.BUCKET), num_buckets).astype(np.int32)


def walk(entries: Array, links: Array, is_sought: Callable[[Array], Array]) -> Array:
    """The row at which each chain first has an entry that `is_sought`, or -1."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, found, length = carry
        entry, exists = read_rows(entries, rows), in_range(rows, len(entries))
        is_found = exists & is_sought(entry)
        following = jnp.where(exists & ~is_found, rows_of(entry[:, NEXT]), PADDING)
        return following, jnp.where(is_found, rows, found), length + 1

    def goes_on(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[0] >= 0).any() & (carry[2] < len(entries))  # A damaged chain may be a ring.

    rows = rows_of(links)
    start = (rows, jnp.full_like(rows, PADDING), jnp.zeros((), np.int32))
    return lax.while_loop(goes_on, advance, start)[1]


def rows_of(links: Array) -> Array:
    return links.astype(np.int32) - 1


def links_of(rows: Array) -> Array:
    return (rows + 1).astype(np.uint32)


def with_column(entries: Array, rows: Array, column: int, values: Array) -> Array:
    """Sets one column in these rows. Negative ones are skipped."""
    return entries.at[rows, column].set(values, mode="drop", wrap_negative_indices=False)


def linked(chains: Chains, rows: Array, keys: Array, last_seen: Array) -> Chains:
    """Puts each key in its row, and in turn at the head of its chain. A row of -1 is skipped."""
    buckets = jnp.where(rows >= 0, buckets_of(keys, len(chains.heads)), PADDING)
    groups = group(buckets[:, None], (len(chains.heads),))
    buckets, rows = groups.keys[:, 0], read_rows(rows, groups.order)
    shares_bucket = buckets[1:] == buckets[:-1]
    has_earlier, has_later = jnp.pad(shares_bucket, (1, 0)), jnp.pad(shares_bucket, (0, 1))
    following = jnp.where(
        has_earlier, links_of(jnp.roll(rows, 1)), take_rows(chains.heads, buckets)
    )
    keys, last_seen = read_rows(keys, groups.order), read_rows(last_seen, groups.order)
    entries = write_rows(chains.entries, rows, jnp.column_stack([keys, following, last_seen]))
    lasts = after(entries[0], jnp.where(has_later, PADDING, buckets))
    return chains._replace(entries=entries, heads=write_rows(chains.heads, lasts, links_of(rows)))


def unlinked(chains: Chains, rows: Array) -> Chains:
    """Takes these distinct rows out of their chains. A row of -1 is skipped."""
    entries = with_column(chains.entries, rows, LAST_SEEN, jnp.zeros((), np.uint32))
    leaving, own = take_rows(entries, rows), links_of(rows)
    buckets = jnp.where(rows >= 0, buckets_of(leaving, len(chains.heads)), PADDING)
    first = take_rows(chains.heads, buckets)
    following = links_of(walk(entries, leaving[:, NEXT], lambda x: x[:, LAST_SEEN] != 0))
    preceding = walk(entries, first, lambda x: x[:, NEXT] == own)
    return chains._replace(
        entries=with_column(entries, preceding, NEXT, following),
        heads=write_rows(chains.heads, jnp.where(preceding < 0, buckets, PADDING), following),
    )
