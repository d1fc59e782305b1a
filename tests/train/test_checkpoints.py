from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse import train

from helpers import assert_close, messy_tensor
from train.optimizers import ALL_OPTIONS, NAMES, loss_fn, make, model_and_batches, run

ocp = pytest.importorskip("orbax.checkpoint")
pytestmark = pytest.mark.promotes

# Written by release 0.1 from `stored_state()`. Later releases must open it: never write it again.
FIXTURE = Path(__file__).parent / "checkpoint_0_1"


def restore(path, like):
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), like)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, shapes)


def save_and_restore(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", tree)
    return restore(path / "checkpoint", tree)


def assert_same_bits(actual, expected):
    def describe(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return x.dtype, x.shape, np.asarray(jax.random.key_data(x) if is_key else x).tobytes()

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(describe, jax.tree.leaves(actual))] == [*map(describe, jax.tree.leaves(expected))]


def test_adam_resumes_with_its_count(tmp_path):
    optimizer, grads = train.adam(0.1), jsparse.IndexedSlices([1.0], [0], (1,))
    table, state = save_and_restore(tmp_path, run(optimizer, jnp.ones(1), [grads]))
    table, state = optimizer.apply(grads, state, table)
    assert_close(table, np.array([0.8]))
    assert state.count == 2


@pytest.mark.sweep(2)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, implementation, rng):
    params, batches = model_and_batches(rng, 8)
    params["table"] = params["table"].astype(jnp.bfloat16)
    grad_fn = jsparse.grad(loss_fn)
    example = jax.eval_shape(grad_fn, params, batches[0])
    sparse = train.adam(optax.linear_schedule(0.1, 0.01, 4), **ALL_OPTIONS)
    optimizer, accumulator = train.Combined(sparse, optax.adam(0.1), example), train.Accumulator(12)
    add = jax.jit(lambda sums, params, ids: accumulator.add(grad_fn(params, ids), sums))

    @jax.jit
    def step(params, state, sums):
        grads, sums = accumulator.take(sums)
        return *optimizer.apply(grads, state, params), sums

    def train_on(numbers, params, state, sums):
        for i in numbers:
            sums = add(sums, params, batches[i])
            if i % 2:
                params, state, sums = step(params, state, sums)
        return params, state, sums

    start = (params, optimizer.init(params), accumulator.init(example))
    halfway = save_and_restore(tmp_path, train_on(range(3), *start))  # Between micro-batches.
    assert_same_bits(train_on(range(3, 8), *halfway), train_on(range(8), *start))


@pytest.mark.parametrize("wide", [False, True])
def test_sparse_values_survive(tmp_path, wide, rng):
    with jax.enable_x64(wide):
        tensor = messy_tensor(rng, (4, 5))
        params, batches = model_and_batches(rng)
        tree = {
            "tensor": tensor,
            "prepared": jsparse.prepare(tensor),
            "slices": jsparse.IndexedSlices([1.0, 2.0], [2 ** (30 + 3 * wide), -1], (2**40,)),
            "pooled": jax.jit(jsparse.grad(loss_fn))(params, batches[0])["table"],
        }
        assert_same_bits(save_and_restore(tmp_path, tree), tree)


def stored_state():
    params = {"table": jnp.ones((3, 2)), "w": jnp.ones(2)}
    grads = {"table": jsparse.IndexedSlices([[2.0, 2.0]], [1], (3, 2)), "w": jnp.ones(2)}
    sparse = train.rowwise_adagrad(0.25, eps=0.0, weight_decay=0.0, catch_up_decay=True)
    optimizer, accumulator = train.Combined(sparse, optax.sgd(0.5), grads), train.Accumulator(2)
    params, state = run(optimizer, params, [grads])
    sums = accumulator.add(grads, accumulator.init(grads))
    tensor = jsparse.SparseTensor([[0, 1], [-1, -1]], [5.0, 0.0], (2, 2))
    return {"params": params, "state": state, "sums": sums, "tensor": tensor}


def test_the_first_release_s_checkpoint_opens():
    expected = stored_state()
    stored = restore(FIXTURE, expected)
    assert_same_bits(stored, expected)
    assert stored["params"]["table"].tolist() == [[1, 1], [0.75, 0.75], [1, 1]]
    assert stored["sums"].sums["table"].indices.tolist() == [1, -1]


def test_names_of_slots_never_change():
    optimizers = {name: make(name) for name in NAMES} | {
        "sgd": make("sgd", momentum=0.9),
        "rmsprop": make("rmsprop", centered=True, momentum=0.9),
    }
    assert {name: " ".join(sorted(x.slots)) for name, x in optimizers.items()} == {
        "adadelta": "delta_nu nu",
        "adagrad": "accumulator",
        "adagrad_da": "accumulator linear",
        "adam": "mu nu",
        "adamw": "mu nu",
        "amsgrad": "mu nu nu_max",
        "ftrl": "accumulator linear",
        "keras_momentum": "velocity",
        "proximal_adagrad": "accumulator",
        "proximal_sgd": "",
        "rmsprop": "mu nu trace",
        "rowwise_adagrad": "accumulator",
        "sgd": "trace",
    }
