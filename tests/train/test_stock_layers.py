"""Other libraries' embedding layers, unchanged, trained with sparse updates."""

import jax
import numpy as np
import optax
import pytest

import jsparse

from helpers import assert_close

HEIGHT, WIDTH = 50, 4
KEY = jax.random.key(0)


def with_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(HEIGHT, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 1, rngs=rngs))
    graph, params = nnx.split(model)
    return params, lambda params, ids: nnx.merge(graph, params)(ids)


def with_linen():
    linen = pytest.importorskip("flax.linen")
    model = linen.Sequential([linen.Embed(HEIGHT, WIDTH), linen.Dense(1)])
    return jax.jit(model.init)(KEY, np.zeros(1, np.int32)), model.apply


def with_equinox():
    nn = pytest.importorskip("equinox").nn
    model = nn.Sequential([nn.Embedding(HEIGHT, WIDTH, key=KEY), nn.Linear(WIDTH, 1, key=KEY)])
    return model, lambda model, ids: jax.vmap(model)(ids)


@pytest.mark.promotes
@pytest.mark.parametrize("build", [with_nnx, with_linen, with_equinox])
def test_training_equals_optax(build):
    params, predict = build()
    ids, labels = np.array([3, 7, 3, 49]), np.array([[1.0], [-1.0], [1.0], [2.0]])
    ours, theirs = jsparse.train.adagrad(0.3, eps=0.0), optax.adagrad(0.3, eps=0.0)
    is_table = jax.tree.map(lambda x: len(x) == HEIGHT, params)
    assert sum(jax.tree.leaves(is_table)) == 1

    def loss_fn(params):
        return ((predict(params, ids) - labels) ** 2).mean()

    def sparse_step(_, carry):
        grads = jsparse.grad(loss_fn, require_sparse=lambda _: is_table)(carry[0])
        return ours.apply(grads, carry[1], carry[0])

    def dense_step(_, carry):
        updates, state = theirs.update(jax.grad(loss_fn)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    trained, _ = jax.lax.fori_loop(0, 30, sparse_step, (params, ours.init(params)))
    assert_close(trained, jax.lax.fori_loop(0, 30, dense_step, (params, theirs.init(params)))[0])
    assert loss_fn(trained) < 0.01 * loss_fn(params)
