"""Sums of entries with equal coordinates. On the CPU, two coalesced lists merge without a sort."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import Shape
from jsparse._core.capacity import require_countable
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.group.kernel import (
    MOST_NATIVE_COLUMNS,
    Groups,
    group,
    is_coalesced,
    native_bounds,
)
from jsparse.kernels.products.kernel import spmm
from jsparse.kernels.products.pattern import Pattern
from jsparse.kernels.shared.backends import NATIVE_FLOATS, call_native
from jsparse.kernels.shared.kernel import Kernel


class Entries(NamedTuple):
    keys: Array  # [slots, columns]
    values: Array  # [slots]


def sum_groups(values: Array, groups: Groups) -> Array:
    """`[slots, ...]`: the sum of each group's values, then zeros. Booleans are or-ed."""
    if values.dtype == bool:
        return sum_groups(values.astype(np.int32), groups) > 0
    # For single numbers, adding into place is faster than visiting each group.
    compressed = CompressedRows(groups.starts, groups.order, None) if values.ndim > 1 else None
    return spmm(None, values, Pattern(groups.numbers, groups.order, compressed), values.shape[0])


def merge_entries(a: Entries, b: Entries, bounds: Shape) -> tuple[Entries, Array]:
    """The sorted, summed entries of both, then padding; and their number. Dtypes must agree."""
    require_countable(len(a.keys) + len(b.keys))
    return _kernel(a, b, bounds=native_bounds(bounds, a.keys.dtype))


def _result_types(a: Entries, b: Entries, *, bounds: Shape) -> tuple[Entries, jax.ShapeDtypeStruct]:
    slots = a.keys.shape[0] + b.keys.shape[0]
    entries = Entries._make(jax.ShapeDtypeStruct((slots, *x.shape[1:]), x.dtype) for x in a)
    return entries, jax.ShapeDtypeStruct((), np.int32)


def _by_sorting(a: Entries, b: Entries, *, bounds: Shape) -> tuple[Entries, Array]:
    groups = group(jnp.concatenate([a.keys, b.keys]), bounds)
    sums = sum_groups(jnp.concatenate([a.values, b.values]), groups)
    return Entries(groups.distinct_keys(), sums), groups.size


def _with_xla(platform: str, a: Entries, b: Entries, *, bounds: Shape) -> tuple[Entries, Array]:
    return _by_sorting(a, b, bounds=bounds)


def _natively(platform: str, a: Entries, b: Entries, *, bounds: Shape) -> tuple[Entries, Array]:
    by_sorting = functools.partial(_by_sorting, bounds=bounds)
    is_supported = a.values.dtype in NATIVE_FLOATS and len(bounds) <= MOST_NATIVE_COLUMNS
    if not (is_supported and a.keys.size and b.keys.size):
        return by_sorting(a, b)

    def by_merging(a: Entries, b: Entries) -> tuple[Entries, Array]:
        results = jax.tree.leaves(_result_types(a, b, bounds=bounds))
        limits = np.array(bounds, np.int64)
        keys, values, count = call_native(platform, "merge", results, *a, *b, bounds=limits)
        return Entries(keys, values), count

    can_merge = is_coalesced(a.keys, bounds) & is_coalesced(b.keys, bounds)
    return lax.cond(can_merge, by_merging, by_sorting, a, b)


_kernel = Kernel(
    "merge", result_types=_result_types, xla=_with_xla, native=_natively, platforms=("cpu",)
)
_kernel.define_derivative_as(_by_sorting)
