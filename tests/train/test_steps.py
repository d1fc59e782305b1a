"""What whole training steps compile to. Nothing here runs, so tables are shapes only."""

import functools

import jax
import numpy as np
import optax
import pytest

import jsparse

from lowering import lowered_for_tpu
from train.optimizers import ALL_OPTIONS, NAMES, loss_fn, make

BATCHES = jax.ShapeDtypeStruct((2, 4, 3), np.int32)
grad_fn = jsparse.grad(loss_fn)


def fused(optimizer, params, state, batches):
    return optimizer.apply(grad_fn(params, batches[0]), state, params)


def clipped_in_a_chain(optimizer, params, state, batches):
    chain = optax.chain(jsparse.train.clip_by_global_norm(1.0), optimizer)
    updates, (_, state) = chain.update(grad_fn(params, batches[0]), ((), state), params)
    return jsparse.train.apply_updates(params, updates), state


def with_optax_apply_updates(optimizer, params, state, batches):
    updates, state = optimizer.update(grad_fn(params, batches[0]), state, params)
    return optax.apply_updates(params, updates), state


def accumulated_and_clipped(optimizer, params, state, batches):
    accumulator = jsparse.train.Accumulator(24, on_error="nan")
    sums, _ = jax.lax.scan(
        lambda sums, ids: (accumulator.add(grad_fn(params, ids), sums), None),
        accumulator.init(jax.eval_shape(grad_fn, params, batches[0])),
        batches,
    )
    grads, _ = jsparse.train.clip_by_global_norm(1.0).update(accumulator.take(sums)[0], None)
    return optimizer.apply(grads, state, params)


def step_and_arguments(route, optimizer, rows, dtype=np.float32, width=8):
    params = {
        "table": jax.ShapeDtypeStruct((rows, width), dtype),
        "w": jax.ShapeDtypeStruct((width,), np.float32),
    }
    step = jax.jit(functools.partial(route, optimizer), donate_argnums=(0, 1))
    return step, (params, jax.eval_shape(optimizer.init, params), BATCHES)


def temporary_bytes(route, optimizer, rows, dtype=np.float32):
    step, arguments = step_and_arguments(route, optimizer, rows, dtype)
    memory = step.lower(*arguments).compile().memory_analysis()
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000
    return memory.temp_size_in_bytes


def assert_memory_ignores_the_height(route, optimizer):
    small, large = (temporary_bytes(route, optimizer, rows) for rows in (10**5, 10**7))
    assert small == large < 10**5


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", NAMES)
def test_memory_of_a_fused_step(name, implementation):
    assert_memory_ignores_the_height(fused, make(name))


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("route", "optimizer"),
    [
        (clipped_in_a_chain, make("ftrl", **ALL_OPTIONS)),
        (with_optax_apply_updates, make("adam")),
        (accumulated_and_clipped, make("rowwise_adagrad", **ALL_OPTIONS)),
    ],
)
def test_memory_of_other_steps(route, optimizer, implementation):
    assert_memory_ignores_the_height(route, optimizer)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("route", [fused, clipped_in_a_chain])
def test_memory_with_a_narrow_table(route, dtype, implementation):
    if (implementation, dtype) == ("xla", "bfloat16") and jax.__version_info__ < (0, 12):
        pytest.skip("this XLA widens the whole table to gather from it on a CPU")
    assert temporary_bytes(route, make("adagrad", stochastic_rounding=True), 10**7, dtype) < 10**5


def with_a_metric_of_the_updates(optimizer, params, state, batches):
    updates, state = optimizer.update(grad_fn(params, batches[0]), state, params)
    return optax.apply_updates(params, updates), state, jsparse.train.global_norm(updates)


def in_a_train_state(optimizer, params, state, batches):
    train_state = pytest.importorskip("flax.training.train_state", exc_type=ImportError)
    own = train_state.TrainState(0, loss_fn, params, optimizer, state)
    own = own.apply_gradients(grads=grad_fn(params, batches[0]))
    return own.params, own.opt_state


def frozen(optimizer, params, state, batches):
    loss, grads = jsparse.value_and_grad(loss_fn)(params, batches[0])
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


ADAM, EMA = make("adam"), jsparse.train.ema(0.9)
CHAIN = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=1e-3))
LAZY = jsparse.train.lazy(optax.apply_if_finite(CHAIN, 3))
LABELS = {"table": "frozen", "w": "trained"}
FREEZING = optax.partition({"frozen": optax.set_to_zero(), "trained": ADAM}, LABELS)
WAITING = jsparse.train.multi_steps(LAZY, 4, capacity=48)
USUAL_STEPS = {
    "lazy, fused": (fused, LAZY),
    "lazy": (with_optax_apply_updates, LAZY),
    "lazy, TrainState": (in_a_train_state, LAZY),
    "lazy, a metric": (with_a_metric_of_the_updates, LAZY),
    "ours": (with_optax_apply_updates, ADAM),
    "ours, a metric": (with_a_metric_of_the_updates, ADAM),
    "ours, guarded": (with_optax_apply_updates, optax.apply_if_finite(ADAM, 3)),
    "frozen": (frozen, FREEZING),
    "lazy, frozen": (frozen, jsparse.train.lazy(FREEZING)),
    "ema, last": (with_optax_apply_updates, optax.chain(ADAM, EMA)),
    "ema, first": (with_optax_apply_updates, optax.chain(EMA, ADAM)),
    "multi_steps": (with_optax_apply_updates, WAITING),
}


@pytest.mark.sweep(5)
@pytest.mark.promotes
@pytest.mark.parametrize("name", USUAL_STEPS)
def test_memory_of_the_usual_steps(name, implementation):
    assert_memory_ignores_the_height(*USUAL_STEPS[name])


@pytest.mark.sweep(3)
@pytest.mark.promotes
@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["lazy", "ours", "ours, a metric", "ours, guarded", "frozen"])
def test_memory_of_the_usual_steps_with_a_narrow_table(name, dtype, implementation):
    assert temporary_bytes(*USUAL_STEPS[name], 10**7, dtype) < 10**5


@pytest.mark.promotes
@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize("optimizer", [ADAM, jsparse.train.lazy(optax.adam(0.1))])
def test_update_and_apply_updates_become_one_row_update(optimizer, implementation):
    def count_row_updates(route):
        step, arguments = step_and_arguments(route, optimizer, 10**6)
        return step.lower(*arguments).compile().as_text().count('target="jsparse_row_update"')

    assert count_row_updates(with_optax_apply_updates) == count_row_updates(in_a_train_state) == 1
    assert count_row_updates(with_a_metric_of_the_updates) > 1


@pytest.mark.sweep(3)
@pytest.mark.promotes
@pytest.mark.parametrize("name", ["lazy", "ours, a metric", "ema, last"])
def test_the_usual_steps_lower_for_tpu(name):
    step, arguments = step_and_arguments(*USUAL_STEPS[name], 10**6)
    assert "custom_call" not in lowered_for_tpu(step, *arguments, has_own_products=True)


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("route", "name"),
    [*((fused, x) for x in NAMES), (clipped_in_a_chain, "adam"), (accumulated_and_clipped, "ftrl")],
)
def test_step_lowers_for_tpu(route, name):
    step, arguments = step_and_arguments(route, make(name, **ALL_OPTIONS), 10**6, "bfloat16")
    text = lowered_for_tpu(step, *arguments, has_own_products=True)
    assert "stablehlo.scatter" in text
    assert "custom_call" not in text


VARIANTS = [
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    ("keras_momentum", {"nesterov": True}),
    ("rmsprop", {"centered": True, "momentum": 0.9}),
    ("ftrl", {"learning_rate_power": -0.3, "l1": 0.2, "l2": 0.3, "l2_shrinkage": 0.4, "beta": 0.5}),
    ("ftrl", {"l1": 0.2, "l2_shrinkage": 0.4, "multiply_linear_by_learning_rate": True}),
]


@pytest.mark.promotes
@pytest.mark.parametrize("implementation", ["native"], indirect=True)
@pytest.mark.parametrize(("name", "settings"), [*((name, {}) for name in NAMES), *VARIANTS])
def test_every_rule_runs_in_the_native_kernel(name, settings, implementation):
    """A rule that cannot be translated falls back to XLA, and is only slow."""
    for options, shape, dtype in [
        ({"weight_decay": 0.1}, (9,), np.float32),
        (ALL_OPTIONS, (9, 4), "bfloat16"),
    ]:
        optimizer = make(name, optax.linear_schedule(0.1, 0.0, 10), **settings, **options)
        table = jax.ShapeDtypeStruct(shape, dtype)
        grads = jsparse.IndexedSlices(np.ones((1, *shape[1:]), np.float32), [0], shape)
        lowered = jax.jit(optimizer.apply).lower(
            grads, jax.eval_shape(optimizer.init, table), table
        )
        assert "custom_call @jsparse_row_update" in lowered.as_text()
