"""The row of each key, and noting that it has been seen."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import PyTree, Shaped
from jsparse._core.indexing import read_rows
from jsparse.kernels.keys.chains import (
    COUNT,
    LAST_SEEN,
    MOST_COUNT,
    Chains,
    buckets_of,
    walk,
    with_column,
)
from jsparse.kernels.shared.backends import call_native
from jsparse.kernels.shared.kernel import Kernel, types_of


def find(chains: Chains, keys: Array) -> Array:
    """The row of each of `[slots, 2]` keys, or -1. No chain holds padding."""
    return _find_kernel(chains._replace(counts=None), keys)


def touch(chains: Chains, keys: Array, clock: Array) -> tuple[Chains, Array, Array]:
    """Notes that the keys were seen at `clock`. Also gives their rows, and how many are not -1."""
    entries, counts, rows, hits = _touch_kernel(chains, keys, clock)
    return Chains(entries, chains.heads, counts), rows, hits


def _rows_type(chains: Chains, keys: Shaped) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(keys.shape[:1], np.int32)


def _find_with_xla(platform: str, chains: Chains, keys: Array) -> Array:
    first = read_rows(chains.heads, buckets_of(keys, len(chains.heads)))
    return walk(chains.entries, first, lambda entries: (entries[:, :2] == keys).all(axis=1))


def _find_natively(platform: str, chains: Chains, keys: Array) -> Array:
    return call_native(platform, "find_keys", [_rows_type(chains, keys)], *chains[:2], keys)[0]


_Touched = tuple[Array, Array | None, Array, Array]


def _touched_types(chains: Chains, keys: Shaped, clock: Shaped) -> PyTree:
    return *types_of((chains.entries, chains.counts)), _rows_type(chains, keys), COUNT


def _touch_with_xla(platform: str, chains: Chains, keys: Array, clock: Array) -> _Touched:
    rows, counts = _find_with_xla(platform, chains, keys), chains.counts
    if counts is not None:
        found = jnp.where(rows >= 0, rows, len(counts))
        counts = counts.at[found].add(1, mode="drop").at[found].min(MOST_COUNT, mode="drop")
    entries = with_column(chains.entries, rows, LAST_SEEN, clock)
    return entries, counts, rows, (rows >= 0).sum(dtype=np.int32)


def _touch_natively(platform: str, chains: Chains, keys: Array, clock: Array) -> _Touched:
    counts = jnp.zeros(0, np.uint32) if chains.counts is None else chains.counts
    results = _touched_types(chains._replace(counts=counts), keys, clock)
    operands = (chains.entries, counts, chains.heads, keys, clock)
    entries, counts, rows, hits = call_native(
        platform, "touch_keys", results, *operands, aliases={0: 0, 1: 1}
    )
    return entries, None if chains.counts is None else counts, rows, hits


_find_kernel = Kernel(
    "find_keys",
    result_types=_rows_type,
    xla=_find_with_xla,
    native=_find_natively,
    platforms=("cpu",),
)
_touch_kernel = Kernel(
    "touch_keys",
    result_types=_touched_types,
    xla=_touch_with_xla,
    native=_touch_natively,
    platforms=("cpu",),
)
