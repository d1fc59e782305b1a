"""A collection with every kind of feature, and the same model in NumPy and on separate tables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse import SparseTensor
from jsparse.train import FeatureConfig, TableCollection, TableConfig, unstack_tables

BATCH = 4
KEY = jax.random.key(0)
ADAGRAD = jsparse.train.adagrad(0.5)
# The first three share a stack, except on a mesh, where "tags" is small enough to be whole.
TABLES = {
    "items": TableConfig(10, 6, name="items", sharded=True),
    "users": TableConfig(7, 6, None, jsparse.train.adagrad(0.5), name="users", sharded=True),
    "tags": TableConfig(5, 6, combiner="sqrtn", name="tags"),
    "words": TableConfig(9, 2, None, jsparse.train.adam(0.1), "sum", name="words", sharded=True),
}
FEATURES = {
    "user": FeatureConfig(TABLES["users"]),
    "seen": FeatureConfig(TABLES["items"]),
    "bought": FeatureConfig(TABLES["items"]),
    "recent": FeatureConfig(TABLES["items"], max_sequence_length=2),
    "tags": FeatureConfig(TABLES["tags"]),
    "query": FeatureConfig(TABLES["words"], max_sequence_length=4),
    "titles": FeatureConfig(TABLES["words"]),
}


def make_collection(mesh=None, **options):
    return TableCollection(FEATURES, ADAGRAD, mesh=mesh, **options)


def padded_batch(rng):
    """Ids with padding, empty bags and ids that are too large, and weights for some of them."""
    shapes = {"user": (BATCH,), "titles": (BATCH, 2, 3)}
    ids = {
        name: rng.integers(-2, x.table.vocabulary_size + 2, shapes.get(name, (BATCH, 3)), np.int32)
        for name, x in FEATURES.items()
    }
    ids["seen"][0] = ids["bought"][1] = -1
    weights = {
        name: np.where(ids[name] < 0, np.nan, rng.uniform(1, 2, ids[name].shape)).astype(np.float32)
        for name in ("seen", "tags")
    }
    return ids, weights


def with_tensors(rng, ids, weights):
    """The same batch, with some features as unsorted tensors."""
    ids, weights = dict(ids), dict(weights)
    for name in ("bought", "recent", "tags", "titles"):
        tensor, order = SparseTensor.from_padded(ids[name]), rng.permutation(ids[name].size)
        indices, values = (np.asarray(x)[order] for x in (tensor.indices, tensor.values))
        ids[name] = SparseTensor(indices, np.where(values < 0, 1, values), tensor.shape)
        if name in weights:
            weights[name] = weights[name].ravel()[order]
    return ids, weights


def lookup_densely(tables, ids, weights):
    """Each feature by itself, as a product with one-hot vectors."""
    results = {}
    for name, feature in FEATURES.items():
        config, length = feature.table, feature.max_sequence_length
        own = ids[name].reshape(BATCH, 1) if ids[name].ndim == 1 else ids[name]
        own = np.pad(own, ((0, 0), (0, length)), constant_values=-1)[:, :length] if length else own
        scales = np.where(own >= 0, weights.get(name, 1.0), 0)
        matrix = scales[..., None] * (own[..., None] == np.arange(config.vocabulary_size))
        if not length:
            divisors = {"sum": 1, "mean": scales.sum(-1), "sqrtn": (scales**2).sum(-1) ** 0.5}
            matrix = matrix.sum(-2) / np.maximum(divisors[config.combiner], 1)[..., None]
        results[name] = matrix.astype(np.float32) @ tables[config.name]
    return results


def score(results):
    return sum(jnp.sin(i + results[name]).sum() for i, name in enumerate(FEATURES))


def make_step(collection):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tables, state, ids, weights):
        def loss_fn(tables):
            results = collection.lookup(tables, ids, weights)
            return score(results), results

        grads, results = jsparse.grad(loss_fn, has_aux=True, require_sparse=True)(tables)
        return *collection.apply(grads, state, tables), results

    return step


def rows_of(tree):
    """The tables or their state by name, as NumPy arrays without padding."""
    return {
        name: jax.tree.map(
            lambda x, name=name: np.array(x)[: TABLES[name].vocabulary_size] if x.ndim else int(x),
            value,
        )
        for name, value in unstack_tables(tree).items()
    }
