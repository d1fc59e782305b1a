import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jsparse
from jsparse import train

from helpers import assert_close, messy_tensor, random_values
from train.optimizers import dense_step, loss_fn, model_and_batches, only_rows

pytestmark = pytest.mark.promotes

CHAIN = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("ours", "theirs", "every_k", "capacity", "is_mean"),
    [
        (CHAIN, CHAIN, 2, 11, True),
        (train.adam(0.1), optax.adam(0.1), lambda step: 1 + step, None, False),
    ],
)
def test_steps_equal_those_of_optax(ours, theirs, every_k, capacity, is_mean, implementation, rng):
    params, batches = model_and_batches(rng, batches=6)
    params |= {"scale": jnp.float32(2)}
    ours = train.multi_steps(ours, every_k, capacity=capacity, use_grad_mean=is_mean)
    theirs = optax.MultiSteps(theirs, every_k, is_mean)

    @jax.jit
    def both(params, state, dense_state, ids):
        grads = jsparse.grad(lambda p: p["scale"] * loss_fn(p, ids))(params)
        updates, _ = ours.update(grads, state, params)
        written_out = optax.apply_updates(params, jax.tree.map(lambda x: x, updates))
        # The inner states have their leaves in the same order.
        tree = jax.tree.structure(dense_state.inner_opt_state)
        inner = tree.unflatten(jax.tree.leaves(state.inner_opt_state))
        dense_state = dense_state._replace(inner_opt_state=inner)
        return (
            ours.apply(grads, state, params),
            written_out,
            dense_step(theirs, grads, dense_state, params),
        )

    state, dense_state, seen = ours.init(params), theirs.init(params), []
    for ids in np.asarray(batches) % 11:
        (new, state), written_out, (dense, dense_state) = both(params, state, dense_state, ids)
        seen = [*seen, *ids.ravel()]
        assert state[:2] == dense_state[:2]
        assert_close((new, written_out), (only_rows(np.isin(range(12), seen), dense, params),) * 2)
        params, seen = new, seen if state.mini_step else []
    assert state.gradient_step == 3


def slices(ids, value=1.0):
    return jsparse.IndexedSlices(np.full(len(ids), value, np.float32), ids, (9,))


def after_steps(opt, gradients):
    table = jnp.zeros(9)
    state = opt.init(table)
    for grads in gradients:
        table, state = opt.apply(grads, state, table)
    return np.asarray(table)


def test_rows_that_do_not_fit():
    def run(on_error, *batches):
        opt = train.multi_steps(train.sgd(2.0), 2, capacity=3, on_error=on_error)
        return after_steps(opt, map(slices, batches))

    assert run("raise", [8, 2, 2], [2, 5, -1]).tolist() == [0, 0, -3, 0, 0, -1, 0, 0, -1]
    assert run("drop", [8, 2, 2], [2, 5, 7]).tolist() == [0, 0, -3, 0, 0, -1, 0, 0, -1]
    assert np.isnan(run("nan", [8, 2, 2], [2, 5, 7])).any()
    with pytest.raises(Exception, match=r"touch 4 rows of `grads` so far, but `capacity` is 3"):
        run("raise", [8, 2, 2], [2, 5, 7])


@pytest.mark.parametrize("capacity", [2, 9])
def test_a_skipped_step_leaves_nothing_in_the_sums(capacity):
    opt = train.multi_steps(optax.apply_if_finite(optax.sgd(2.0), 3), 2, capacity=capacity)
    gradients = [slices([1], np.nan), slices([4]), slices([1]), slices([1])]
    assert after_steps(opt, gradients).tolist() == [0, -2, 0, 0, 0, 0, 0, 0, 0]


def test_narrow_gradients_are_summed_in_float32_and_tensors_keep_their_pattern(rng):
    matrix = messy_tensor(rng, (3, 3), padding=0)
    params = {"table": jnp.zeros(9, jnp.bfloat16), "matrix": matrix}
    grads = {"table": jsparse.IndexedSlices(jnp.ones(1, jnp.bfloat16), [4], (9,)), "matrix": matrix}
    opt = train.multi_steps(train.sgd(1.0), 512, capacity=1, use_grad_mean=False)
    new, _ = jax.lax.fori_loop(
        0, 512, lambda _, x: opt.apply(grads, x[1], x[0]), (params, opt.init(params))
    )
    assert new["table"][4] == -512
    assert_close(new["matrix"], matrix * -511.0, 1e-3)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("capacity", [8, None])
def test_on_a_mesh(capacity, rng):
    opt = train.multi_steps(optax.adam(0.1), 2, capacity=capacity, on_error="nan")

    @jax.jit
    def run(params, batches):
        def step(carry, ids):
            return opt.apply(jsparse.grad(loss_fn)(carry[0], ids), carry[1], carry[0]), None

        return jax.lax.scan(step, (params, opt.init(params)), batches)[0][0]

    params = {"table": random_values(rng, (12, 4)), "w": random_values(rng, 4)}
    batches = rng.integers(4, 12, (2, 2, 3), np.int32)
    expected = run(params, batches)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
        actual = run(jax.device_put(params, {"table": P("x"), "w": P()}), batches)
    assert_close(actual, expected)
    assert actual["table"].sharding.shard_shape((12, 4)) == (6, 4)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="`every_k` is 0"):
        train.multi_steps(train.sgd(1.0), 0, capacity=2)
    with pytest.raises(ValueError, match="dense, with 9 rows, but its `capacity` is 2"):
        after_steps(train.multi_steps(train.sgd(1.0), 2, capacity=2), [jnp.ones(9)])
    with pytest.raises(ValueError, match=r"of shape \(4,\)"):
        opt = train.multi_steps(train.sgd(1.0), 2, capacity=2)
        after_steps(opt, [jsparse.IndexedSlices([1.0], [0], (4,))])


def test_capacities_that_are_mapped_over_a_tensor_stay_with_their_parameters():
    params = {"a": jsparse.SparseTensor([[0]], [1.0], (2,)), "table": jnp.ones((9, 3))}
    capacities = jax.tree.map(lambda x: 4 if len(x) == 9 else None, params)
    optimizer = train.multi_steps(train.sgd(1.0), 2, capacity=capacities)
    assert jax.eval_shape(optimizer.init, params).acc_grads["table"].shape == (4, 3)
