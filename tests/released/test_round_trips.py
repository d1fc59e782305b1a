"""What this release sends or stores, it can use again: by pickle, by Flax, and as an executable."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import serialize_executable

import jsparse
from jsparse import train
from jsparse.kernels.shared.backends import HANDLERS

from helpers import assert_close
from train.optimizers import ALL_OPTIONS, NAMES, make

pytestmark = pytest.mark.promotes


def sent(x):
    return pickle.loads(pickle.dumps(x))


def halving(w, g, state, step):
    return w - g / 2, state


def row_one():
    return jsparse.IndexedSlices([4.0], [1], (3,))


@pytest.mark.parametrize("name", NAMES)
def test_every_rule_is_pickled_with_its_settings(name):
    optimizer = make(name, **ALL_OPTIONS)
    assert sent(optimizer) == optimizer != sent(make(name))
    config = train.TableConfig(3, 1, optimizer=optimizer, name="items")
    assert sent(config) == config


@pytest.mark.parametrize(
    ("make_tx", "change"),
    [
        (lambda: train.sgd(0.5), -2),
        (lambda: train.Optimizer(halving, {}, 1.0), -2),
        (lambda: train.lazy(train.sgd(0.5)), -2),
        (lambda: train.multi_steps(train.sgd(0.5), 1, capacity=2), -2),
        (lambda: train.Combined(train.sgd(0.5), train.clip_by_global_norm(1), row_one()), -2),
        (lambda: train.clip_by_global_norm(1.0), 1),
        (lambda: train.ema(0.5), 4),
    ],
)
def test_what_has_been_used_can_be_pickled(make_tx, change):
    tx, table = make_tx(), jnp.ones(3)
    state = tx.init(table)
    jax.eval_shape(tx.update, row_one(), state, table)
    assert_close(sent(tx).update(row_one(), sent(state), table)[0], np.array([0, change, 0]))


def test_a_copy_of_a_transformation_is_equal():
    tx = train.lazy(optax.sgd(0.5))
    assert copy.deepcopy(tx) == copy.copy(tx) == tx


def collection(rows=3):
    config = train.TableConfig(rows, 2, name="items")
    return train.TableCollection({"id": train.FeatureConfig(config)}, train.adam(0.1))


def test_flax_serialises_our_pytrees():
    flax = pytest.importorskip("flax.serialization")
    a = jsparse.SparseTensor([[0, 1], [2, 0]], [1.0, 2.0], (3, 2))
    tables, bags = collection().init(jax.random.key(0)), {"id": jnp.array([[2, 0]])}
    saved = {
        "tensors": [a, jsparse.prepare(a), jsparse.grad(lambda x: x.values.sum())(a)],
        "slices": row_one(),
        "tables": tables,
        "grads": jsparse.grad(lambda x: collection().lookup(x, bags)["id"].sum())(tables),
        "states": [collection().init_state(tables), train.lazy(optax.adagrad(0.1)).init(a)],
    }
    restored = flax.from_bytes(jax.tree.map(jnp.zeros_like, saved), flax.to_bytes(saved))
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    for new, old in zip(*map(jax.tree.leaves, (restored, saved)), strict=True):
        assert new.dtype == old.dtype and (new == old).all()
    assert_close(restored["tensors"][1] @ jnp.ones(2), np.array([1, 0, 2]))
    assert_close(collection().lookup(restored["tables"], bags), collection().lookup(tables, bags))

    with pytest.raises(ValueError, match="other names or sizes"):
        flax.from_bytes(
            jax.eval_shape(collection(4).init, jax.random.key(0)), flax.to_bytes(tables)
        )
    with pytest.raises(ValueError, match="prepared in only one"):
        flax.from_bytes(a, flax.to_bytes(saved["tensors"][1]))


FRESH = """
import pickle, sys, jax, jsparse
assert not {"flax", "keras", "equinox"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 1)  # This raises once a back end has started.
from jax.experimental import serialize_executable
*executable, arguments = pickle.load(sys.stdin.buffer)
print(serialize_executable.deserialize_and_load(*executable)(*arguments).tolist())
from flax import serialization
print(serialization.is_serializable(jsparse.SparseTensor))
"""


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU's executable")
def test_a_fresh_process_runs_an_executable_and_teaches_flax():
    pytest.importorskip("flax")

    def step(table, ids):
        bags, optimizer = jsparse.SparseTensor.from_padded(ids), train.sgd(1.0)
        grads = jsparse.grad(lambda t: jsparse.embedding_lookup_sparse(t, bags).sum())(table)
        return optimizer.apply(grads, optimizer.init(table), table)[0]

    arguments = np.ones(3, np.float32), np.array([[0, 2]], np.int32)
    executable = serialize_executable.serialize(jax.jit(step).lower(*arguments).compile())
    data = pickle.dumps((*executable, arguments))
    output = subprocess.check_output([sys.executable, "-c", FRESH], input=data)
    assert output.decode().splitlines() == ["[0.5, 1.0, 0.5]", "True"]


def test_every_handler_is_listed():
    sources = (x.read_text("utf-8") for x in Path(__file__).parents[2].glob("csrc/*/*.c[cu]"))
    found = {name for text in sources for name in re.findall(r"HANDLER\(jsparse_(\w+)", text)}
    assert found == set(HANDLERS)
