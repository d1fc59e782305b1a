"""Awkward inputs, and their dense values by NumPy alone."""

import jax
import jax.numpy as jnp
import numpy as np

import jsparse


def random_values(rng, shape, dtype=np.float32):
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(-5, 6, shape).astype(dtype)
    values = rng.standard_normal(shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def messy_tensor(rng, shape, entries=12, dtype=np.float32, padding=3, padding_value=np.nan):
    """Unsorted, with duplicates, and with padding that has just one bad coordinate."""
    entries = entries if all(shape) else 0
    indices = rng.integers(0, np.maximum(shape, 1), (entries + padding, len(shape)))
    indices[: entries // 4] = indices[entries // 4 : 2 * (entries // 4)]
    values = random_values(rng, entries + padding, dtype)
    for slot in range(entries, entries + padding):
        axis = rng.integers(len(shape))
        indices[slot, axis] = rng.choice([-1, -7, shape[axis], shape[axis] + 5])
        if jnp.issubdtype(dtype, jnp.inexact):
            values[slot] = padding_value
    order = rng.permutation(entries + padding)
    return jsparse.SparseTensor(jnp.asarray(indices[order], np.int32), values[order], shape)


def dense_of(sparse):
    """The dense value of a `SparseTensor` or `IndexedSlices`. Anything else passes through."""
    if not isinstance(sparse, jsparse.SparseTensor | jsparse.IndexedSlices):
        return sparse
    indices, values = np.asarray(sparse.indices), np.asarray(sparse.values)
    indices = indices[:, None] if isinstance(sparse, jsparse.IndexedSlices) else indices
    is_entry = ((indices >= 0) & (indices < sparse.shape[: indices.shape[1]])).all(axis=1)
    dense = np.zeros((1, *sparse.shape), _widened(values).dtype)
    np.add.at(dense, (np.zeros(is_entry.sum(), int), *indices[is_entry].T), values[is_entry])
    return dense[0]


def assert_close(actual, expected, tolerance=1e-5):
    """Compares pytrees by their dense values. NaN equals nothing."""

    def is_sparse(x):
        return isinstance(x, jsparse.SparseTensor | jsparse.IndexedSlices)

    def compare(ours, theirs):
        ours, theirs = _widened(dense_of(ours)), _widened(dense_of(theirs))
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(compare, actual, expected, is_leaf=is_sparse)


def _widened(array):
    array = np.asarray(array)
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array


def entries_of(tensor):
    """Each entry's coordinates and value, in the order of the slots."""
    slots = zip(
        np.asarray(tensor.indices).tolist(), np.asarray(tensor.values).tolist(), strict=True
    )
    inside = [range(length) for length in tensor.shape]
    return [(tuple(at), x) for at, x in slots if all(map(range.__contains__, inside, at))]


def stored(tensor):
    """Dense booleans: where a tensor has an entry."""
    return dense_of(tensor.with_values(np.ones(tensor.capacity, np.int32))) > 0


def assert_coalesced(tensor, where):
    """The tensor has one entry wherever `where` is true, in row-major order."""
    assert [list(at) for at, _ in entries_of(tensor)] == np.argwhere(where).tolist()
