"""Checkpoints of a Flax model with its `nnx.Optimizer`, in the form that `unstack_tables` gives.

Release 0.2 ran this file to write its own. Later ones must open that: never run it again.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse import tables, train

from helpers import assert_close
from released import stored_training as stored

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("jsparse.nnx")
pytest.importorskip("orbax.checkpoint")
pytestmark = pytest.mark.promotes

ONES = jax.nn.initializers.ones


class Model(nnx.Module):
    def __init__(self, rngs):
        self.bag = jsparse.nnx.EmbeddingBag(2, 1, embedding_init=ONES, keyed=True, rngs=rngs)
        self.collection = jsparse.nnx.EmbeddingCollection(stored.collection(), rngs=rngs)
        self.linear = jsparse.nnx.Linear(2, 1, kernel_init=ONES, rngs=rngs)

    def __call__(self, keys):
        rows = self.collection({"user": keys, "day": jnp.arange(len(keys))})
        return self.bag(keys[:, None]) + sum(rows.values()) + self.linear(stored.tensor())[0]


def new_training():
    model = Model(nnx.Rngs(0))
    return model, nnx.Optimizer(model, train.lazy(optax.sgd(0.5, 0.5)), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, keys):
    model.bag.assign(keys[:, None], model, optimizer)
    model.collection.assign({"user": keys}, model, optimizer)
    optimizer.update(model, jsparse.nnx.grad(lambda x: x(keys).sum())(model))


def restore(path, training):
    state = nnx.state(training)
    by_table = stored.read_checkpoint(path, tables.unstack_tables(state))
    nnx.update(training, tables.stack_tables(by_table, state))
    return training


def test_a_model_of_0_2_trains_on():
    model, optimizer = restore(stored.FOLDER / "nnx.zip", new_training())
    assert model.bag.embedding[...].tolist() == [[0.5], [1]]
    step(model, optimizer, stored.KEYS[:1])
    # The second step of momentum is one and a half times the first.
    assert optimizer.step[...] == 2
    assert model.bag.embedding[...].tolist() == [[-0.25], [1]]
    assert model.linear.kernel[...].tolist() == [[1], [-2.75]]
    by_table = tables.unstack_tables(model.collection.tables.get_value())
    assert (by_table["users"].tolist(), by_table["days"][0]) == ([[-0.25], [1]], -0.25)


def test_a_model_of_0_1_trains_on():
    """It was saved before its first step, with rows of 2 and accumulators of 3."""
    configs = {name: tables.TableConfig(2, 1, name=name) for name in "ab"}
    collection = tables.TableCollection({k: tables.FeatureConfig(x) for k, x in configs.items()})
    model = jsparse.nnx.EmbeddingCollection(collection, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, train.adagrad(1.0, eps=0.0), wrt=nnx.Param)
    restore(stored.FOLDER.with_name("nnx_0_1.zip"), (model, optimizer))
    optimizer.update(model, jsparse.nnx.grad(lambda x: x({"b": jnp.array([1])})["b"].sum())(model))
    by_table = tables.unstack_tables(model.tables.get_value())
    assert_close(by_table, {"a": np.array([[2], [2]]), "b": np.array([[2], [1.5]])})


if __name__ == "__main__":
    training = new_training()
    step(*training, stored.KEYS[:1])
    stored.write_checkpoint(stored.FOLDER / "nnx.zip", tables.unstack_tables(nnx.state(training)))
