"""A kind of table that jsparse has never heard of works wherever an array does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import train
from jsparse.ops.embedding.table import ArrayTable

from helpers import assert_close, random_values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """Bytes, and one scale."""

    codes: jax.Array
    scale: jax.Array

    shape = property(lambda self: self.codes.shape)
    dtype = property(lambda self: self.scale.dtype)

    def read_rows(self, ids, *, fusible=True):
        return ArrayTable(self.codes).read_rows(ids).astype(self.dtype) * self.scale

    def sum_rows(self, ids, bags, weights, num_bags, dtype):
        return ArrayTable(self.read_rows(ids)).sum_rows(None, bags, weights, num_bags, dtype)

    def update_rows(self, update, gradient, state):
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Versioned(ArrayTable):
    """It counts its updates."""

    version: jax.Array

    def update_rows(self, update, gradient, state):
        array, state = super().update_rows(update, gradient, state)
        return Versioned(array, self.version + 1), state


IDS = np.array([[4, 0, -1], [-1, -1, -1], [2, 2, 5]], np.int32)
BAGS = jsparse.SparseTensor.from_padded(IDS)
COLLECTION = train.TableCollection(
    {"bag": train.FeatureConfig(train.TableConfig(6, 3, name="items"))}, train.adagrad(0.5)
)


def in_collection(table):
    like = jax.eval_shape(COLLECTION.init, jax.random.key(0))
    return jax.tree.map(lambda _: table, like)


LOOKUPS = {
    "plain": lambda table: jsparse.embedding_lookup(table, IDS, max_norm=2.0),
    "pooled": lambda table: jsparse.embedding_lookup_sparse(table, BAGS, jnp.arange(9.0), "sqrtn"),
    "safe": lambda table: jsparse.safe_embedding_lookup_sparse(table, BAGS, default_id=1),
    "segments": lambda table: jsparse.sparse_segment_mean(table, [1, 5, 3], [0, 0, 2], 3),
    "collection": lambda table: COLLECTION.lookup(in_collection(table), {"bag": IDS}),
    "collection, one id": lambda table: COLLECTION.lookup(in_collection(table), {"bag": IDS[0]}),
    "sampled loss": lambda table: jsparse.nce_loss(
        table, None, [1, 4], jnp.ones((2, 3)), 2, 6, key=jax.random.key(0)
    ),
}


@pytest.fixture
def scaled(rng):
    return Scaled(jnp.array(rng.integers(-128, 128, (6, 3), np.int8)), jnp.float32(1 / 64))


@pytest.mark.parametrize("name", LOOKUPS)
def test_every_lookup_takes_it(name, scaled):
    expected = LOOKUPS[name](scaled.codes.astype(np.float32) / 64)
    assert_close(jax.jit(LOOKUPS[name])(scaled), expected)


def test_without_weights_of_floats_it_cannot_be_trained(scaled):
    with pytest.raises(TypeError, match="A Scaled cannot be trained"):
        train.adagrad(0.5).init({"table": scaled})


def by_applying(optimizer, grads, state, table):
    return optimizer.apply(grads, state, table)


def by_changes(optimizer, grads, state, table):
    changes, state = optimizer.update(grads, state, table)
    return train.apply_updates(table, changes), state


def by_collection(optimizer, grads, state, table):
    tables, state = COLLECTION.apply(*map(in_collection, (grads, state, table)))
    return *tables.stacks.values(), *state.stacks.values()


@pytest.mark.parametrize("route", [by_applying, by_changes, by_collection])
def test_optimisers_update_it_through_its_own_method(route, rng):
    array, optimizer = jnp.array(random_values(rng, (6, 3))), train.adagrad(0.5)

    @jax.jit
    def step(table):
        grads = jsparse.grad(lambda x: (LOOKUPS["pooled"](x) ** 2).sum(), allow_int=True)(table)
        return route(optimizer, grads, optimizer.init(table), table)

    table, state = step(Versioned(array, jnp.int32(0)))
    assert_close((table.array, state), step(array))
    assert table.version == 1
