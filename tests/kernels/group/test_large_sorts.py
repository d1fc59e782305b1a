"""Inputs that are large enough for the bucket sort and for a merge on several threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse.kernels.group.kernel import group
from jsparse.kernels.merge.kernel import Entries, merge_entries

SLOTS = 140_000


def sorted_by_numpy(keys, bounds):
    is_padding = ((keys < 0) | (keys >= bounds)).any(axis=1)
    keys = np.where(is_padding[:, None], -1, keys)
    order = np.lexsort([*keys.T[::-1], is_padding])
    keys, is_entry = keys[order], ~is_padding[order]
    is_first = is_entry & np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
    return order, keys, np.where(is_entry, is_first.cumsum() - 1, -1)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((1,), np.int32),
        ((2**31,), np.int32),
        ((300, 1000), np.int32),
        ((2**29, 2**28), np.int32),  # The widest keys that the buckets can take,
        ((2**29, 2**29), np.int32),  # and one bit more.
        ((50, 1, 2**40), np.int64),
    ],
)
def test_group_is_a_stable_sort(x64, rng, bounds, dtype):
    uniform = rng.integers(0, bounds, (SLOTS, len(bounds)), dtype)
    padded, skewed = uniform.copy(), uniform.copy()
    padded[rng.random(SLOTS) < 0.6, -1] = -1
    skewed[rng.random(SLOTS) < 0.9, 0] = 0
    in_order = sorted_by_numpy(padded, bounds)[1]
    for keys in (uniform, padded, skewed, in_order, np.roll(in_order, SLOTS // 2, axis=0)):
        for ours, theirs in zip(group(keys, bounds), sorted_by_numpy(keys, bounds), strict=False):
            assert np.array_equal(ours, theirs)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("bounds", "index_dtype", "dtype"),
    [
        ((200_000,), np.int32, jnp.bfloat16),
        ((400, 500), np.int32, np.float32),
        ((40, 50, 100), np.int64, np.float64),
    ],
)
def test_merge_adds_coalesced_entries(implementation, x64, rng, bounds, index_dtype, dtype):
    def entries(positions):
        keys = np.full((SLOTS // 2, len(bounds)), bounds[0], index_dtype)
        values = np.full(SLOTS // 2, np.nan, dtype)
        keys[: len(positions)] = np.stack(np.unravel_index(positions, bounds), axis=1)
        values[: len(positions)] = positions % 7
        return Entries(keys, values)

    many, others = (np.sort(rng.choice(200_000, 69_000, replace=False)) for _ in range(2))
    pairs = [(many, others), (many, many), (many[:1], others), (many, many[:0]), (many[:0],) * 2]
    pairs += [(many[::-1], others), (many, others // 2)]  # These are not coalesced.
    for a, b in pairs:
        (keys, values), count = jax.device_get(merge_entries(entries(a), entries(b), bounds))
        positions, repeats = np.unique(np.concatenate([a, b]), return_counts=True)
        assert np.array_equal(np.ravel_multi_index(tuple(keys[:count].T), bounds), positions)
        assert np.array_equal(values[:count], repeats * (positions % 7))
        assert (keys[count:] == -1).all()
        assert (values[count:] == 0).all()
