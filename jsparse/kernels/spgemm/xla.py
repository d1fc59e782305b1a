"""The product of two sparse matrices in XLA, which defines the kernels of `kernel.py`.

The number of scalar products depends on the data, so a loop spells them out a chunk at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import SameTree
from jsparse._core.indexing import PADDING, take_rows
from jsparse.kernels.compress.kernel import CompressedRows, compress
from jsparse.kernels.group.kernel import Groups, group
from jsparse.kernels.products.compressed import owners, rows_of, values_of

_MOST = np.iinfo(np.int32).max
_SHORTEST_CHUNK = 256


class _Products(NamedTuple):
    """For each scalar product: where it goes, and its factors' positions. Then -1."""

    rows: Array
    cols: Array
    in_a: Array
    in_b: Array


def _fold_products(
    step: Callable[[SameTree, _Products], SameTree],
    carry: SameTree,
    a: CompressedRows,
    b: CompressedRows,
) -> SameTree:
    """If `a` has no duplicates, a row has no more products than `b` has slots, and is never cut."""
    slots = a.sources.shape[0]
    length = jax.core.max_dim(_SHORTEST_CHUNK, slots + b.sources.shape[0])
    positions, a_rows = jnp.arange(slots, dtype=np.int32), rows_of(a)
    counts = take_rows(jnp.diff(b.offsets), a.sources)
    b_ends = take_rows(b.offsets[1:], a.sources)

    def fold_chunk(state: tuple[Array, SameTree]) -> tuple[Array, SameTree]:
        begin, carry = state
        ends = jnp.cumsum(jnp.where(positions >= begin, counts, 0), dtype=np.int32)
        end = jnp.min(jnp.where(ends > length, positions, slots))
        row_start = take_rows(a.offsets, take_rows(a_rows, end, PADDING), slots)
        end = jnp.where(row_start > begin, row_start, jnp.maximum(end, begin + 1))
        in_a = owners(jnp.where(positions < end, ends, length), length)
        in_a = jnp.where(in_a < end, in_a, PADDING)
        in_b = take_rows(b_ends - ends, in_a) + jnp.arange(length, dtype=np.int32)
        in_b = jnp.where(in_a < 0, PADDING, in_b)
        rows, cols = take_rows(a_rows, in_a, PADDING), take_rows(b.sources, in_b, PADDING)
        return end, step(carry, _Products(rows, cols, in_a, in_b))

    return lax.while_loop(lambda state: state[0] < slots, fold_chunk, (jnp.int32(0), carry))[1]


def _fold_entries(
    step: Callable[[SameTree, Groups], SameTree],
    carry: SameTree,
    a: CompressedRows,
    b: CompressedRows,
    columns: int,
) -> SameTree:
    """Folds over the product's entries, some whole rows at a time."""
    rows, inner = a.offsets.shape[0] - 1, b.offsets.shape[0] - 1
    distinct = group(jnp.stack([rows_of(a), a.sources], axis=1), (rows, inner)).distinct_keys()

    def group_chunk(carry: SameTree, products: _Products) -> SameTree:
        return step(carry, group(jnp.stack(products[:2], axis=1), (rows, columns)))

    return _fold_products(
        group_chunk, carry, compress(distinct[:, 0], distinct[:, 1], rows, inner), b
    )


def offsets(platform: str, a: CompressedRows, b: CompressedRows, *, columns: int) -> Array:
    def count(counts: Array, groups: Groups) -> Array:
        rows = groups.distinct_keys()[:, 0]
        return counts.at[rows].add(1, mode="drop", wrap_negative_indices=False)

    counts = _fold_entries(count, jnp.zeros(a.offsets.shape[0], np.int32), a, b, columns)
    starts = jnp.cumsum(counts, dtype=np.int32) - counts
    return jnp.where(lax.cummin(starts) < 0, _MOST, starts)


def indices(a: CompressedRows, b: CompressedRows, columns: int, capacity: int) -> Array:
    def append(state: tuple[Array, Array], groups: Groups) -> tuple[Array, Array]:
        out, used = state
        slots = used + jnp.arange(groups.keys.shape[0], dtype=np.int32)
        out = out.at[slots].set(groups.distinct_keys(), mode="drop", wrap_negative_indices=False)
        return out, jnp.minimum(used + groups.size, capacity)

    empty = jnp.full((capacity, 2), PADDING, np.int32)
    return _fold_entries(append, (empty, jnp.int32(0)), a, b, columns)[0]


def planned(
    given: Array,
    b_values: Array,
    a: CompressedRows,
    b: CompressedRows,
    c: CompressedRows,
    sampled: bool,
) -> Array:
    """Given the values of `a`, those of `c`; or if `sampled`, the other way round."""
    source, target = (c, a) if sampled else (a, c)
    given, b_values = values_of(source, given), values_of(b, b_values)

    def add(out: Array, products: _Products) -> Array:
        in_c = _search(c, products.rows, products.cols)
        read, written = (in_c, products.in_a) if sampled else (products.in_a, in_c)
        if target.slots is not None:
            written = take_rows(target.slots, written, PADDING)
        terms = take_rows(given, read) * take_rows(b_values, products.in_b)
        return out.at[written].add(terms, mode="drop", wrap_negative_indices=False)

    return _fold_products(add, jnp.zeros(len(target.sources), given.dtype), a, b)


def _search(compressed: CompressedRows, rows: Array, cols: Array) -> Array:
    """The positions of entries, by bisection within their rows; -1 for those that it lacks."""
    ends = take_rows(compressed.offsets[1:], rows)

    def skip_smaller(bit: Array, first: Array) -> Array:
        stride = np.int32(2 ** (bits - 1)) >> bit
        is_smaller = take_rows(compressed.sources, first + stride - 1) < cols
        return jnp.where((stride <= ends - first) & is_smaller, first + stride, first)

    bits = len(compressed.sources).bit_length()
    found = lax.fori_loop(
        np.int32(0), np.int32(bits), skip_smaller, take_rows(compressed.offsets, rows)
    )
    return jnp.where(
        (found < ends) & (take_rows(compressed.sources, found) == cols), found, PADDING
    )
