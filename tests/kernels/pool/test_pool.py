"""Pooled lookups against NumPy, in each form and order that the CPU's kernel tells apart."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads

import jsparse

from helpers import assert_close, random_values

HEIGHT, BAGS, LENGTH = 90, 3000, 12
COMBINERS = ("sum", "mean", "sqrtn")


def expected_rows(table, bags, ids, weights, count, combiner):
    """A too-large id reads as zero, and counts."""
    matrix = scipy.sparse.coo_array((weights.astype(float), (bags, ids)), (count, 2 * len(table)))
    sums = matrix.tocsr()[:, : len(table)] @ table.astype(float)
    if combiner == "sum":
        return sums
    totals = np.bincount(bags, weights ** (1 if combiner == "mean" else 2), count)[:, None]
    divisors = totals if combiner == "mean" else np.sqrt(totals)
    return np.divide(sums, divisors, out=np.zeros_like(sums), where=totals != 0)


def draw_slots(rng, form):
    """Coordinates and ids. The first and last bags, and some others, are empty."""
    slots = BAGS * LENGTH
    bags = np.sort(rng.integers(2, BAGS - 3, slots)) // 3 * 3 + 1
    coordinates = np.stack([bags, rng.integers(0, LENGTH, slots)], axis=1)
    ids = rng.integers(-5, HEIGHT + 5, slots)
    if "hot" in form:
        coordinates[slots // 4 : slots // 2, 0] = bags[slots // 4]
    if "strays" in form:  # Padding whose ids are in range.
        coordinates[rng.random(slots) < 0.1, 0] = -1
        coordinates[rng.random(slots) < 0.1, 1] = LENGTH
        coordinates[:700, 0], coordinates[10_000:29_000, 0] = BAGS, np.iinfo(np.int32).min
    if "trailing" in form:
        coordinates[slots // 3 :] = -1
    if "halves" in form:  # Each half is in order.
        coordinates = np.roll(coordinates, slots // 2, axis=0)
    return rng.permutation(coordinates) if "shuffled" in form else coordinates, ids


@jax.jit
def every_lookup(tables, bags, weights):
    lookup = functools.partial(jsparse.embedding_lookup_sparse, sp_ids=bags)
    options = [(x, own, name) for x in tables for own in (None, weights) for name in COMBINERS]
    return [lookup(x, sp_weights=own, combiner=name) for x, own, name in options]


def check_lookups(rng, given, bags, ids, is_entry, dtype=np.float32, tolerance=1e-4):
    tables = [random_values(rng, (HEIGHT, width), dtype) for width in (1, 20, 70)]
    weights = np.where(is_entry, rng.random(ids.shape) + 0.1, np.nan).astype(np.float32)
    weights = weights.astype(np.float64) if dtype == np.float64 else weights
    expected = [
        expected_rows(x, bags[is_entry], ids[is_entry], own[is_entry], BAGS, name)
        for x in tables
        for own in (np.ones_like(weights), weights)
        for name in COMBINERS
    ]
    for actual, wanted in zip(every_lookup(tables, given, weights), expected, strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(np.asarray(actual, float), wanted, tolerance, tolerance * 10)


def check_tensor(rng, form, index_dtype=np.int32, **options):
    coordinates, ids = (x.astype(index_dtype) for x in draw_slots(rng, form))
    is_entry = ((coordinates >= 0) & (coordinates < (BAGS, LENGTH))).all(axis=1) & (ids >= 0)
    tensor = jsparse.SparseTensor(jnp.asarray(coordinates), ids, (BAGS, LENGTH))
    check_lookups(rng, tensor, coordinates[:, 0], ids, is_entry, **options)


@pytest.mark.parametrize(
    "form", ["sorted", "hot", "strays", "trailing", "halves", "shuffled strays", "shuffled hot"]
)
def test_tensors(form, implementation, rng):
    check_tensor(rng, form)


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (jnp.bfloat16, 2**-8)])
def test_other_dtypes(dtype, tolerance, implementation, x64, rng):
    for form in ("strays", "shuffled"):
        check_tensor(rng, form, np.int64, dtype=dtype, tolerance=tolerance)


def test_padded_arrays(implementation, rng):
    ids = rng.integers(-40, HEIGHT + 5, (BAGS, LENGTH), np.int32)
    ids[::7] = -1
    check_lookups(rng, ids, np.indices(ids.shape)[0], ids, ids >= 0)


IDS = np.array([[[4, 0, -1], [-1, -1, -1]], [[2, 2, 5], [-1, 1, 3]]], np.int32)
WEIGHTS = np.array([[[1, 2, 9], [9, 9, 9]], [[3, -1, 2], [9, -2, -3]]], np.float32)


@pytest.mark.promotes
@pytest.mark.parametrize(
    ("lookup", "options"),
    [
        (jsparse.embedding_lookup_sparse, {}),
        (jsparse.embedding_lookup_sparse, {"max_norm": 1.0}),
        (jsparse.safe_embedding_lookup_sparse, {}),
        (jsparse.safe_embedding_lookup_sparse, {"default_id": 1}),
    ],
)
def test_an_array_means_what_its_tensor_does(lookup, options, rng):
    tensor = jsparse.SparseTensor.from_padded(IDS)
    for table in (random_values(rng, (6, 2, 3)), np.arange(6, dtype=np.float16)):
        expected = lookup(table, tensor, WEIGHTS.ravel(), **options)
        assert_close(lookup(table, IDS.tolist(), WEIGHTS, **options), expected)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("combiner", COMBINERS)
def test_transforms_of_an_array(combiner, implementation, x64, rng):
    lookup = functools.partial(jsparse.embedding_lookup_sparse, combiner=combiner)
    table, weights = random_values(rng, (6, 3), np.float64), abs(WEIGHTS).astype(np.float64)
    check_grads(jax.jit(lambda x, w: lookup(x, IDS, w)), (table, weights), order=1)
    check_grads(jax.jit(lambda x: lookup(x, IDS, weights) ** 2), (table,), order=2)
    assert_close(jax.vmap(lookup, (None, 0, 0))(table, IDS, weights), lookup(table, IDS, weights))

    def loss(table):
        return jnp.sin(lookup(2 * table, IDS)).sum()

    sparse = jax.jit(jsparse.grad(loss, require_sparse=True))(table)
    assert_close(jsparse.to_dense(sparse), jax.grad(loss)(table))


def test_arrays_without_slots():
    assert_close(jsparse.embedding_lookup_sparse(jnp.ones((3, 2)), IDS[0, :, :0]), np.zeros((2, 2)))
    assert jsparse.embedding_lookup_sparse(jnp.ones((3, 2)), IDS[0, :0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("ids", "weights", "error", "message"),
    [
        ([0, 1], None, ValueError, r"must be \[batch, length\]"),
        ([[0.0, 1.0]], None, TypeError, "must hold integers"),
        ([[0, 3]], None, IndexError, "holds 3"),
        ([[0, 1]], [1.0, 1.0], ValueError, r"has shape \(2,\), but the ids have \(1, 2\)"),
    ],
)
def test_bad_arrays(ids, weights, error, message):
    with pytest.raises(error, match=message):
        jsparse.embedding_lookup_sparse(jnp.ones((3, 2)), ids, weights)
