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


@pytest.mark.parametrize("name", NAMES)
def test_memory_of_a_fused_step(name, implementation):
    assert_memory_ignores_the_height(fused, make(name))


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("route", [fused, clipped_in_a_chain])
def test_memory_with_a_narrow_table(route, dtype, implementation):
    if (implementation, dtype) == ("xla", "bfloat16") and jax.__version_info__ < (0, 12):
        pytest.skip("this XLA widens the whole table to gather from it on a CPU")
    assert temporary_bytes(route, make("adagrad", stochastic_rounding=True), 10**7, dtype) < 10**5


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
