"""Our optimisers in optax's place, and sparse gradients in optax's hands."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jsparse
from jsparse import train

from helpers import assert_close, dense_of, random_values
from train.optimizers import ALL_OPTIONS, NAMES, loss_fn, make, messy_slices, model_and_batches

pytestmark = pytest.mark.promotes


def params_and_grads(rng):
    params = {"table": random_values(rng, (6, 3)), "w": random_values(rng, ())}
    grads = {"table": messy_slices(rng, (6, 3)), "w": random_values(rng, ())}
    return jax.tree.map(jnp.asarray, params), grads


def densified(grads):
    return {key: jnp.asarray(dense_of(x)) for key, x in grads.items()}


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    "optimizer",
    [*map(make, NAMES), make("rowwise_adagrad", **ALL_OPTIONS), make("adam", lazy=False)],
    ids=repr,
)
def test_update_and_apply_updates_equal_apply(optimizer, rng):
    @jax.jit
    def both(grads, state, params):
        updates, new_state = optimizer.update(grads, state, params, ignored=1)
        assert isinstance(updates["table"], jsparse.IndexedSlices) == optimizer.lazy
        stepped = train.apply_updates(params, updates), optax.apply_updates(params, updates)
        return optimizer.apply(grads, state, params), stepped, new_state

    params, _ = params_and_grads(rng)
    state = optimizer.init(params)
    for _ in range(3):
        (params, state), stepped, new_state = both(params_and_grads(rng)[1], state, params)
        assert_close((stepped, new_state), ((params, params), state))


def test_params_are_needed_only_if_the_change_depends_on_them(rng):
    params, grads = params_and_grads(rng)
    adam, theirs = make("adam"), optax.adam(0.1)
    expected, _ = jax.jit(theirs.update)(densified(grads), theirs.init(params))
    assert_close(adam.update(grads, adam.init(params))[0], expected)
    for optimizer in [make("adamw"), make("ftrl"), make("sgd", weight_bounds=(0, 1))]:
        with pytest.raises(ValueError, match="`params` is None"):
            optimizer.update(grads, optimizer.init(params))


@pytest.mark.sweep(3)
@pytest.mark.parametrize("max_norm", [0.5, 100.0])
def test_norm_and_clipping_equal_optax_on_dense_gradients(max_norm, implementation, rng):
    params, batches = model_and_batches(rng)

    @jax.jit
    def clipped(grads):
        grads = grads | {"pooled": jsparse.grad(loss_fn)(params, batches[0])["table"]}
        result, _ = train.clip_by_global_norm(max_norm).update(grads, None)
        return grads, train.global_norm(grads), result

    grads, norm, result = clipped(params_and_grads(rng)[1])
    expected = np.sqrt(sum((np.asarray(x) ** 2).sum() for x in densified(grads).values()))
    assert_close(norm, expected)
    assert_close(result, {k: dense_of(x) * min(1, max_norm / expected) for k, x in grads.items()})
    assert isinstance(result["pooled"], jsparse.IndexedSlices)


def test_norm_of_narrow_floats_and_of_nothing():
    ones = jsparse.IndexedSlices(jnp.ones(1024, jnp.bfloat16), np.zeros(1024, np.int32), (2,))
    assert train.global_norm(ones) == 1024
    assert train.global_norm([jnp.full(4, 300, np.float16), jnp.arange(3)]) == 600
    clipped, _ = train.clip_by_global_norm(512.0).update(ones, None)
    assert (clipped.dtype, dense_of(clipped)[0]) == (jnp.bfloat16, 512)
    nothing = {"unused": jsparse.IndexedSlices([], [], (2,)), "w": jnp.zeros(2)}
    assert_close(train.clip_by_global_norm(0.0).update(nothing, None)[0], nothing)


@pytest.mark.parametrize(
    "transformation",
    [
        optax.chain(train.clip_by_global_norm(1.0), make("adam")),
        optax.partition({0: make("adagrad"), 1: optax.lion(0.1)}, {"table": 0, "w": 1}),
        optax.inject_hyperparams(train.rmsprop)(0.1, momentum=0.5),
        optax.centralize(),
        optax.set_to_zero(),
    ],
)
def test_optax_wrappers_give_the_dense_result(transformation, rng):
    @jax.jit
    def step(grads, params):
        updates, _ = transformation.update(grads, transformation.init(params), params)
        return optax.apply_updates(params, updates)

    params, grads = params_and_grads(rng)
    assert_close(step(grads, params), step(densified(grads), params))


@pytest.mark.parametrize(
    "transformation",
    [
        optax.sgd(0.1),
        optax.adam(0.1),
        optax.adafactor(0.1),
        optax.clip(1.0),
        optax.clip_by_global_norm(1.0),
        optax.clip_by_block_rms(1.0),
        optax.add_decayed_weights(0.1),
        optax.scale_by_schedule(lambda count: 0.5),
        optax.MultiSteps(make("adam"), 2),
        optax.chain(make("adam"), optax.scale(0.5)),
    ],
)
def test_dense_transformations_refuse_slices(transformation, rng):
    params, grads = params_and_grads(rng)
    state = jax.eval_shape(transformation.init, params)
    with pytest.raises((TypeError, ValueError, NotImplementedError)):
        jax.eval_shape(transformation.update, grads, state, params)


def test_combined_gives_each_side_its_own_leaves(rng):
    params, batches = model_and_batches(rng)
    grad_fn = jsparse.grad(loss_fn)
    dense = optax.chain(optax.adamw(0.1), optax.contrib.reduce_on_plateau(patience=1))
    ours = train.Combined(
        make("adagrad", eps=0.0), dense, jax.eval_shape(grad_fn, params, batches[0])
    )
    labels = {"table": "sparse", "w": "dense"}
    theirs = optax.partition({"sparse": optax.adagrad(0.1, eps=0.0), "dense": dense}, labels)

    def through_updates(optimizer, grad_fn):
        def step(carry, ids):
            params, state = carry
            updates, state = optimizer.update(grad_fn(params, ids), state, params, value=1.0)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0]

    def fused(carry, ids):
        return ours.apply(grad_fn(carry[0], ids), carry[1], carry[0], value=1.0), None

    (actual, state), _ = jax.lax.scan(fused, (params, ours.init(params)), batches)
    assert_close(actual, through_updates(theirs, jax.grad(loss_fn))[0])
    assert_close((actual, state), through_updates(ours, grad_fn))
    assert [x.shape for x in jax.tree.leaves(state.sparse.slots)] == [(12, 3)]
    assert max(x.size for x in jax.tree.leaves(state.dense)) == 3


def test_combined_takes_slices_for_a_leaf_that_is_no_table(rng):
    params = {"table": jnp.ones(3), "w": jnp.ones(3)}
    slices = jsparse.IndexedSlices([1.0], [1], (3,))
    optimizer = train.Combined(
        make("sgd", 1.0), optax.sgd(2.0), {"table": slices, "w": params["w"]}
    )
    params, _ = optimizer.apply({"table": slices, "w": slices}, optimizer.init(params), params)
    assert_close(params, {"table": np.array([1, 0, 1]), "w": np.array([1, -1, 1])})


def test_combined_refuses_what_does_not_fit(rng):
    params, grads = params_and_grads(rng)
    with pytest.raises(ValueError, match="no IndexedSlices"):
        train.Combined(make("sgd"), optax.sgd(0.1), params)
    with pytest.raises(TypeError, match="comes second"):
        train.Combined(optax.sgd(0.1), make("sgd"), grads)
    with pytest.raises(ValueError, match="`params` has leaves of shapes"):
        train.Combined(make("sgd"), optax.sgd(0.1), grads).init(params["table"])


def test_clipping_accumulation_and_updates_keep_a_table_sharded(rng):
    optimizer = make("rowwise_adagrad", weight_decay=0.1, catch_up_decay=True)
    chain = optax.chain(train.clip_by_global_norm(0.5), optimizer)
    accumulator = train.Accumulator(8, on_error="nan")

    def step(params, ids):
        grads = jsparse.grad(loss_fn)(params, ids)
        grads, _ = accumulator.take(accumulator.add(grads, accumulator.init(grads)))
        updates, state = chain.update(grads, chain.init(params), params)
        return train.apply_updates(params, updates), state

    params, batches = model_and_batches(rng)
    expected = jax.jit(step)(params, batches[0])
    with jax.set_mesh(
        jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    ):
        params = jax.device_put(params, {"table": P("x"), "w": P()})
        actual = jax.jit(step)(params, jax.device_put(np.asarray(batches)[0], P("x")))
    assert_close(actual, expected)
    for array in (actual[0]["table"], *(x["table"] for x in actual[1][1].slots.values())):
        assert array.sharding.shard_shape(array.shape)[0] == 6
