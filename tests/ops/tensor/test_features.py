import itertools

import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor
from jsparse.kernels.fingerprint.strings import fingerprint64

from helpers import assert_close, assert_coalesced, entries_of, messy_tensor, random_values


@pytest.mark.sweep(2)
def test_ids_become_coordinates(draw, rng):
    def run(ids, weights):
        return (
            jsparse.to_indicator(ids, 4).astype(np.int32),
            jsparse.merge(ids, weights, 4),
            jsparse.bincount(ids, weights, axis=-1, maxlength=4),
            jsparse.bincount(ids, axis=-1, maxlength=4, binary_output=True),
            jsparse.bincount(ids, maxlength=4),
        )

    ids = draw(dtype=np.int32)
    weights = ids.with_values(random_values(rng, ids.capacity))
    counts, sums = np.zeros((2, *ids.shape[:-1], 4))
    for (at, id_), (_, weight) in zip(entries_of(ids), entries_of(weights), strict=True):
        if 0 <= id_ < 4:
            counts[(*at[:-1], id_)] += 1
            sums[(*at[:-1], id_)] += weight
    results = jax.jit(run)(ids, weights)
    assert_close(
        results, (counts.clip(0, 1), sums, sums, counts.clip(0, 1), counts.reshape(-1, 4).sum(0))
    )
    assert_coalesced(results[2], counts > 0)


def test_merge_takes_a_list_of_ids():
    ids = SparseTensor.from_lists([[2], [0]])
    merged = jsparse.merge([ids, ids.with_values([1, 4])], ids.with_values([0.5, 7.0]), [3, 5])
    assert (merged.shape, entries_of(merged)) == ((2, 3, 5), [((0, 2, 1), 0.5), ((1, 0, 4), 7)])


def hash_of(values, key=0xDECAFCAFFE):
    """TensorFlow's fold, on Python's integers."""
    multiplier, modulus = 0xC6A4A7935BD1E995, 2**64

    def mix(x):
        return x % modulus ^ x % modulus >> 47

    for value in values:
        key ^= multiplier ^ mix(value * multiplier) * multiplier
        key = mix(mix(key * multiplier) * multiplier)
    return key


def rows_of(x):
    if not isinstance(x, SparseTensor):
        return np.asarray(x).tolist()
    entries = sorted(entries_of(x), key=lambda entry: entry[0])
    return [[value for at, value in entries if at[0] == row] for row in range(x.shape[0])]


def hashed_entries(inputs, buckets):
    return [
        ((row, column), hash_of(values) % buckets)
        for row, features in enumerate(zip(*map(rows_of, inputs), strict=True))
        for column, values in enumerate(itertools.product(*features))
    ]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("buckets", [1000, 2**31])
def test_cross_hashed_under_jit(rng, buckets):
    def run(a, b, dense):
        crossed = [[dense, a, b], [dense, dense], [a, jsparse.eye(5, 0, np.int32)]]
        return [jsparse.cross_hashed(inputs, buckets) for inputs in crossed]

    a, b = messy_tensor(rng, (5, 2), dtype=np.int32), messy_tensor(rng, (5, 9), dtype=np.int8)
    dense = rng.integers(-(2**31), 2**31, (5, 2), np.int32)
    mixed, only_dense, empty = jax.jit(run)(a, b, dense)
    assert entries_of(mixed) == hashed_entries([a, b, dense], buckets)
    assert entries_of(only_dense) == hashed_entries([dense, dense], buckets)
    assert (only_dense.shape, entries_of(empty)) == ((5, 4), [])


def test_cross_hashed_is_tensorflows():
    """The answer was recorded from `tf.sparse.cross_hashed`."""
    words = SparseTensor.from_lists([["a"], ["b", "c"]])
    crossed = jsparse.cross_hashed([words, [["d"], ["e"]], [[2**40], [-3]]], 10**9)
    assert (crossed.shape, crossed.values.tolist()) == ((2, 2), [698682906, 927425822, 590839841])


def test_cross_hashed_without_buckets(x64):
    crossed = jsparse.cross_hashed([jax.numpy.array([[-(2**50)]]), [["a"]]], hash_key=2**63 + 5)
    expected = hash_of([-(2**50), fingerprint64("a").item()], 2**63 + 5)
    assert crossed.values.tolist() == [expected % (2**63 - 1)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ids: jsparse.to_indicator(ids, 7), IndexError, "holds 7"),
        (lambda ids: jsparse.merge(ids, ids.T, 9), ValueError, "same slots"),
        (lambda ids: jax.jit(jsparse.bincount)(ids), ValueError, "Pass maxlength"),
        (lambda ids: jsparse.bincount(ids, ids, binary_output=True), ValueError, "only one"),
        (lambda ids: jsparse.cross_hashed([ids]), ValueError, "jax_enable_x64"),
        (lambda ids: jsparse.cross_hashed([ids, [[0.5]]], 9), TypeError, "integers or strings"),
        (lambda ids: jsparse.cross_hashed([ids, [1]], 9), ValueError, "batch, length"),
        (lambda ids: jsparse.cross_hashed([ids, ids], 9, capacity=3), ValueError, "capacity=4"),
        (
            lambda ids: jsparse.cross_hashed([ids, ids], 9, capacity=2**31),
            ValueError,
            "smaller capacity",
        ),
        (lambda ids: jax.jit(jsparse.cross)([ids]), TypeError, "cross_hashed"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(SparseTensor.from_lists([[7, 2]]))
