"""Sparse updates in the hands of optax's and Equinox's own functions."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse import train

from helpers import assert_close, dense_of, random_values
from train.optax_list import RATE, is_matrix
from train.optimizers import dense_step, loss_fn, model_and_batches

pytestmark = pytest.mark.promotes

ADAM = train.adam(0.1)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adamw", {"weight_decay": RATE, "mask": is_matrix, "nesterov": True}),
        ("adamw", {"weight_decay": 0.5, "mask": {"table": False, "w": True}}),
        ("adam", {"eps_root": 0.1, "mu_dtype": jnp.bfloat16}),
        ("amsgrad", {"eps_root": 0.1, "mu_dtype": jnp.bfloat16}),
        ("sgd", {"momentum": 0.5, "accumulator_dtype": jnp.bfloat16}),
        ("rmsprop", {"momentum": 0.5, "nesterov": True}),
    ],
)
def test_rules_take_the_keywords_of_optax(name, settings, rng):
    ours, theirs = (getattr(module, name)(0.1, **settings) for module in (train, optax))
    params, _ = model_and_batches(rng)
    init, update = ours
    actual, expected = (params, init(params)), (params, theirs.init(params))
    dense = jax.jit(dense_step, static_argnums=0)
    for _ in range(3):
        table = jsparse.IndexedSlices(random_values(rng, (12, 3)), np.arange(12), (12, 3))
        grads = {"table": table, "w": random_values(rng, 3)}
        updates, state = update(grads, actual[1], actual[0])
        actual = optax.apply_updates(actual[0], updates), state
        expected = dense(theirs, grads, expected[1], expected[0])
    is_narrow = any(key.endswith("dtype") for key in settings)
    assert_close(actual[0], expected[0], 1e-3 if is_narrow else 1e-5)
    assert any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(state)) == is_narrow


def test_new_keywords_add_no_injected_setting_to_checkpoints():
    state = optax.inject_hyperparams(train.adamw)(0.1).init(jnp.ones(3))
    assert set(state.hyperparams) == {"learning_rate", "b1", "b2", "eps", "weight_decay"}


def looked_up(params, ids):
    return ((params["table"][ids].astype(np.float32) @ params["w"].astype(np.float32)) ** 2).sum()


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("tx", "loss", "dtype", "length"),
    [
        (ADAM, loss_fn, np.float32, 3),
        (ADAM, looked_up, jnp.bfloat16, 9),  # More ids than rows.
        (
            optax.chain(train.clip_by_global_norm(0.1), ADAM, train.ema(0.5)),
            loss_fn,
            jnp.bfloat16,
            9,
        ),
        (train.lazy(optax.adam(0.1)), loss_fn, np.float32, 3),
        (train.multi_steps(ADAM, 1, capacity=11), loss_fn, np.float32, 3),
    ],
)
def test_inside_apply_if_finite(tx, loss, dtype, length, rng):
    params = jax.tree.map(lambda x: x.astype(dtype), model_and_batches(rng)[0])
    ids = rng.integers(0, 12, (2, length), np.int32)

    def step(tx, scale):
        grads = jsparse.grad(lambda p: scale * loss(p, ids))(params)
        structure = jax.tree.structure(grads)
        updates, _ = tx.update(grads, tx.init(params), params)
        assert jax.tree.structure(grads) == structure
        return optax.apply_updates(params, updates)

    guarded = jax.jit(lambda scale: step(optax.apply_if_finite(tx, 3), scale))
    assert_close(
        guarded(1.0), jax.jit(lambda: step(tx, 1.0))(), 2**-7 if dtype != np.float32 else 1e-5
    )
    assert_close(guarded(np.nan), params, 0)


def test_a_gradient_from_outside_jit_keeps_its_form(rng):
    params, batches = model_and_batches(rng)
    grads = jsparse.grad(loss_fn)(params, batches[0])
    structure, tx = jax.tree.structure(grads), optax.apply_if_finite(ADAM, 3)
    expected, _ = ADAM.update(grads, ADAM.init(params), params)
    assert_close(tx.update(grads, tx.init(params), params)[0], expected)
    assert_close(jax.jit(lambda: ADAM.update(grads, ADAM.init(params), params)[0])(), expected)
    assert_close(pickle.loads(pickle.dumps(grads)), grads)
    assert jax.tree.structure(grads) == structure


@pytest.mark.parametrize("tx", [ADAM, train.lazy(optax.adam(0.1))])
def test_with_equinox(tx):
    eqx = pytest.importorskip("equinox")
    first, second = jax.random.split(jax.random.key(0))
    layers = eqx.nn.Embedding(9, 4, key=first), eqx.nn.MLP(4, 1, 2, 1, jnp.tanh, key=second)
    model = eqx.nn.Sequential(layers)
    params, rest = eqx.partition(model, eqx.is_array)
    grad_fn = jsparse.grad(lambda x: jax.vmap(eqx.combine(x, rest))(jnp.array([3, 7, 3])).sum())

    @eqx.filter_jit
    def step(model, state):
        params = eqx.filter(model, eqx.is_array)
        grads = grad_fn(params)
        updates, _ = tx.update(grads, state, params)
        expected, _ = dense_step(optax.adam(0.1), grads, optax.adam(0.1).init(params), params)
        return eqx.apply_updates(model, updates), updates, expected

    new, updates, expected = step(model, tx.init(params))
    for changed in new, eqx.apply_updates(model, updates):
        assert_close(eqx.filter(changed, eqx.is_array), expected)
    assert isinstance(updates.layers[0].weight, jsparse.IndexedSlices)


@pytest.mark.sweep(2)
def test_updates_are_right_however_they_are_used(implementation, rng):
    params, batches = model_and_batches(rng)
    table, tx = params["table"], train.adamw(0.1, weight_decay=0.5)

    @jax.jit
    def step(params, other):
        grads = jsparse.grad(loss_fn)(params, batches[0])
        updates, state = tx.update(grads, tx.init(params), params)
        own, change = params["table"], updates["table"]
        return grads, (own + change, own + 2 * change, other + change, own - change), state

    grads, sums, state = step(params, 2 * table)
    new, expected_state = tx.apply(grads, tx.init(params), params)
    change = new["table"] - table
    assert_close(sums, (table + change, table + 2 * change, 2 * table + change, table - change))
    assert_close(state, expected_state)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_adding_an_update_keeps_a_narrow_dtype_and_rounds_once(dtype):
    params = {"table": jnp.ones(3, dtype), "w": jnp.ones(3, dtype)}
    grads = {"table": jsparse.IndexedSlices(jnp.ones(1, dtype), [1], (3,)), "w": params["w"]}
    updates, _ = ADAM.update(grads, ADAM.init(params), params)
    new = {key: params[key] + updates[key] for key in params}
    assert [x.dtype for x in new.values()] == [dtype, dtype]
    assert_close(new["table"], ADAM.apply(grads, ADAM.init(params), params)[0]["table"], 0)
    assert dense_of(updates["table"])[1] == pytest.approx(-0.1, rel=1e-4)


def test_accumulating_and_averaging_in_an_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jsparse import nnx as sparse_nnx

    model = nnx.Embed(9, 1, embedding_init=jax.nn.initializers.zeros, rngs=nnx.Rngs(0))
    ema = train.ema(0.5)
    tx = optax.chain(train.multi_steps(optax.sgd(8.0), 2, capacity=2), ema)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, ids):
        optimizer.update(model, sparse_nnx.grad(lambda x: x(ids).sum())(model))

    for row in [2, 0, 1]:
        step(model, optimizer, jnp.array([row]))
    assert model.embedding[:3, 0].tolist() == [-4, 0, -4]
    nnx.update(model, ema.read(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert model.embedding[:3, 0].tolist() == [-3, 0, -3]
