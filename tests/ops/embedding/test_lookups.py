import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.test_util import check_grads

import jsparse
from jsparse import SparseTensor, embedding_lookup, embedding_lookup_sparse

from helpers import assert_close, dense_of, messy_tensor, random_values

T = np.array([1.0, 2.0, 4.0], np.float32)
DIVISORS = {"sum": lambda w: 1, "mean": np.sum, "sqrtn": np.linalg.norm}


def messy_bags(rng, shape, height):
    """Ids in any order, some negative, with NaN weights on all that is padding."""
    bags = messy_tensor(rng, shape, entries=10)
    ids = np.where(np.isnan(bags.values), 10**6, rng.integers(-1, height, bags.capacity))
    return bags.with_values(ids), np.where(ids < 0, np.nan, bags.values).astype(np.float32)


def by_definition(table, bags, weights, combiner, max_norm=np.inf):
    table = table * np.minimum(1, max_norm / np.linalg.norm(table, axis=1, keepdims=True))
    pooled = np.zeros((*bags.shape[:-1], table.shape[1]))
    for bag in np.ndindex(bags.shape[:-1]):
        own = (np.asarray(bags.indices)[:, :-1] == bag).all(axis=1) & ~np.isnan(weights)
        if own.any():
            rows = table[np.asarray(bags.values)[own]]
            pooled[bag] = weights[own] @ rows / DIVISORS[combiner](weights[own])
    return pooled


@pytest.mark.parametrize("combiner", DIVISORS)
@pytest.mark.parametrize(("shape", "max_norm"), [((6, 3), None), ((2, 4, 3), 2.0), ((9,), None)])
def test_pooled_lookup(combiner, shape, max_norm, implementation, rng):
    table, (bags, weights) = random_values(rng, (7, 6)), messy_bags(rng, shape, 7)
    for given, meant in ((weights, weights), (None, weights * 0 + 1)):
        pooled = embedding_lookup_sparse(table, bags, given, combiner, max_norm)
        assert_close(pooled, by_definition(table, bags, meant, combiner, max_norm or np.inf), 1e-4)


@pytest.mark.parametrize("combiner", DIVISORS)
def test_safe_lookup(combiner, rng):
    table, (bags, weights) = random_values(rng, (7, 6)), messy_bags(rng, (9, 3), 7)
    kept = weights if combiner == "sum" else np.where(weights > 0, weights, np.nan)
    expected = by_definition(table, bags, kept, combiner)
    expected[~expected.any(axis=1)] = table[4]
    weights = bags.with_values(weights)
    assert_close(jsparse.safe_embedding_lookup_sparse(table, bags, weights, combiner, 4), expected)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(("combiner", "max_norm"), [("sum", None), ("mean", 2.0), ("sqrtn", None)])
def test_gradients(combiner, max_norm, implementation, x64, rng):
    bags, weights = messy_bags(rng, (6, 3), 7)
    lookup = jax.jit(lambda t, w: embedding_lookup_sparse(t, bags, w, combiner, max_norm))
    table = random_values(rng, (7, 5), np.float64)
    check_grads(lookup, (table, rng.uniform(1, 2, bags.capacity)), 2, ("fwd", "rev"))
    gradients = jax.jit(jax.grad(lambda *x: lookup(*x).sum(), (0, 1)))(table, weights.astype(float))
    assert np.isfinite(gradients[0]).all() and not gradients[1][np.isnan(weights)].any()


def test_narrow_ids():
    assert embedding_lookup(jnp.arange(300), np.array([130, 255], np.uint8)).tolist() == [130, 255]


def test_empty_bags_keep_their_rows():
    assert embedding_lookup_sparse(T, SparseTensor.from_lists([[], [2], []])).tolist() == [0, 4, 0]


def test_weighted_bag_and_both_gradients(implementation):
    bag = SparseTensor.from_lists([[0, 2, 2]])
    both = jsparse.value_and_grad(lambda t, w: embedding_lookup_sparse(t, bag, w, "sum")[0], (0, 1))
    value, (table, weights) = both(T, jnp.array([1.0, 2.0, 3.0]))
    assert (value, dense_of(table).tolist(), weights.tolist()) == (21, [1, 0, 5], [1, 4, 4])
    assert table.indices.tolist() == [0, 2, 2]


def test_tied_weights():
    value, gradient = jsparse.value_and_grad(lambda t: embedding_lookup(t, 1) + (t * t).sum())(T)
    assert (value, gradient.tolist()) == (23, [2, 5, 8])


def test_per_example_gradients_stay_sparse():
    def loss(table, ids):
        return embedding_lookup_sparse(table, SparseTensor.from_padded(ids[None]), None, "sum")[0]

    gradients = jax.vmap(jsparse.grad(loss), (None, 0))(T, jnp.array([[0, 0], [1, 2]]))
    assert gradients.indices.tolist() == [[0, 0], [1, 2]]
    assert jsparse.to_dense(gradients).tolist() == [[2, 0, 0], [0, 1, 1]]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("lookup", [embedding_lookup, lambda table, ids: table[ids]])
def test_no_table_sized_work(lookup, implementation):
    ids, opt = jnp.array([3, 3, 7]), jsparse.train.adagrad(0.1)
    gradient = jsparse.grad(lambda table: lookup(table, ids).sum())
    assert dense_of(gradient(jnp.ones((9, 8))))[:, 0].tolist() == [0, 0, 0, 2, 0, 0, 0, 1, 0]
    step = jax.jit(lambda t, state: opt.apply(gradient(t), state, t), donate_argnums=(0, 1))
    table = jax.ShapeDtypeStruct((10**8, 8), np.float32)
    memory = step.lower(table, jax.eval_shape(opt.init, table)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**4
    assert memory.alias_size_in_bytes >= 2 * 4 * table.size


def test_batches_of_one_capacity_share_a_trace():
    traces = []

    @jax.jit
    def lookup(bags):
        traces.append(bags)
        return embedding_lookup_sparse(T, bags, combiner="sum")

    sums = [lookup(SparseTensor.from_lists([[1] * n, [0]], capacity=8)) for n in (4, 5, 6)]
    assert [x.tolist() for x in sums] == [[8, 1], [10, 1], [12, 1]] and len(traces) == 1


def pooled(table, ids):
    return embedding_lookup_sparse(table, SparseTensor.from_padded(ids[:, None]))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("lookup", [embedding_lookup, pooled])
def test_bad_ids(lookup, implementation):
    ids, opt = jnp.array([3, -1]), jsparse.train.ftrl(1.0)
    with pytest.raises(IndexError, match="holds 3, but the table's number of rows is 3"):
        lookup(T, ids)

    @jax.jit
    def step(table, ids):
        gradient = jsparse.grad(lambda table: lookup(table, ids).sum())(table)
        return lookup(table, ids), opt.apply(gradient, opt.init(table), table)[0]

    assert [x.tolist() for x in step(T, ids)] == [[0, 0], T.tolist()]
    checked = checkify.checkify(jax.jit(lookup), checkify.index_checks)
    assert "index 3 is out of bounds" in checked(T, ids)[0].get()
    assert checked(T, jnp.array([2, -1]))[0].get() is None


def test_ids_are_never_truncated():
    with pytest.raises(ValueError, match="4294967297"):
        embedding_lookup(T, np.array([2**32 + 1]))


def test_misaligned_weights():
    bags = SparseTensor.from_lists([[0], [1, 2]])
    with pytest.raises(ValueError, match="same slots"):
        embedding_lookup_sparse(T, bags, SparseTensor.from_lists([[1.0, 1.0], [1.0]]))
