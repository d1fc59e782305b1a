import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jsparse
import jsparse.nnx
from jsparse.io import as_keys
from jsparse.tables import (
    FeatureConfig,
    TableCollection,
    TableConfig,
    grow,
    stack_tables,
    unstack_tables,
)

from helpers import assert_close

pytestmark = pytest.mark.promotes
ONES = jax.nn.initializers.ones
TX = jsparse.train.lazy(optax.sgd(0.25, momentum=0.5))


class Model(nnx.Module):
    """Two layers of the same size, of which each must renew only its own rows."""

    def __init__(self, rows=2):
        rngs, table = nnx.Rngs(0), TableConfig(rows, 1, ONES, name="users", keyed=True)
        collection = TableCollection({"user": FeatureConfig(table)})
        self.users = jsparse.nnx.EmbeddingCollection(collection, rngs=rngs)
        self.items = jsparse.nnx.EmbeddingBag(rows, 1, embedding_init=ONES, keyed=True, rngs=rngs)

    def __call__(self, users, items):
        return self.users(users)["user"].ravel(), self.items(items).ravel()


def start(rows=2):
    model = Model(rows)
    return model, nnx.Optimizer(model, TX, wrt=nnx.Param)


def batch(users, items):
    return {"user": as_keys(users)}, as_keys([[x] for x in items])


@nnx.jit(donate_argnums=(0, 1))
def step(model, optimizer, users, items):
    users = model.users.assign(users, model, optimizer)
    model.items.assign(items, model, optimizer)
    grads = jsparse.nnx.grad(lambda m: sum(x.sum() for x in m(users, items)))(model)
    optimizer.update(model, grads)


def trained():
    model, optimizer = start()
    for users, items in [([2**40, 2], [5, 6]), ([2**40, -1], [5, 6]), ([2**40, 3], [7, 6])]:
        step(model, optimizer, *batch(users, items))
    return model, optimizer


# After one, two and three steps a weight is 0.75, 0.375 and -0.0625.
PROBE = batch([2**40, 2, 3], [5, 6, 7])
EXPECTED = (np.float32([-0.0625, 0, 0.75]), np.float32([0, -0.0625, 0.75]))


def test_new_keys_start_afresh_and_a_call_admits_none():
    model, _ = trained()
    for _ in range(2):
        assert_close(nnx.jit(Model.__call__)(model, *PROBE), EXPECTED)
    assert model.items.index.get_value()["embedding"].admissions == 3


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("rows", "carry"), [(2, lambda x, like: stack_tables(unstack_tables(x), like)), (4, grow)]
)
def test_a_model_and_its_optimiser_are_restored_or_grown(rows, carry):
    other = start(rows)
    nnx.update(other, carry(nnx.state(trained()), nnx.state(other)))
    assert_close(other[0](*PROBE), EXPECTED)
    step(*other, *batch([3, -1], [7, -1]))
    assert_close(other[0](*batch([3], [7])), (np.float32([0.375]), np.float32([0.375])))


def test_errors():
    model, optimizer = start()
    with pytest.raises(ValueError, match="not among what `optimizer` trains"):
        Model().items.assign(PROBE[1], model, optimizer)
    with pytest.raises(TypeError, match="in that order"):
        model.items.assign(PROBE[1], optimizer, model)
    with pytest.raises(TypeError, match="as_keys"):
        model.items(np.array([[1]]))
    with pytest.raises(ValueError, match="keyed=True"):
        jsparse.nnx.EmbeddingBag(2, 1, rngs=nnx.Rngs(0)).assign(PROBE[1], model, optimizer)
