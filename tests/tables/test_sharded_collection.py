import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import jsparse
from jsparse.train import FeatureConfig, TableCollection, TableConfig, stack_tables, unstack_tables

from helpers import assert_close
from lowering import lowered_for_tpu
from tables import cases
from tables.cases import KEY


def make_mesh(*shape):
    explicit = (jax.sharding.AxisType.Explicit,) * len(shape)
    devices = jax.devices()[-math.prod(shape) :]
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], explicit, devices=devices)


def start(collection):
    tables = collection.init(KEY)
    return tables, collection.init_state(tables)


@pytest.fixture(scope="module")
def batches():
    rng = np.random.default_rng(0)
    return [cases.with_tensors(rng, *cases.padded_batch(rng)) for _ in range(3)]


def train(collection, training, batches):
    step = cases.make_step(collection)
    for batch in batches:
        *training, results = step(*training, *batch)
    return training, results


@pytest.fixture(scope="module")
def unsharded(batches):
    collection = cases.make_collection()
    training, results = train(collection, start(collection), batches)
    return [cases.rows_of(x) for x in training], results


@pytest.mark.sweep(2)
@pytest.mark.parametrize("axis_name", ["y", None])
def test_training_equals_one_device(axis_name, batches, unsharded):
    mesh = make_mesh(2, 2)
    with jax.set_mesh(mesh):
        collection = cases.make_collection(mesh, axis_name=axis_name)
        placed = jax.device_put(batches, NamedSharding(mesh, P("x")))
        training, results = train(collection, start(collection), placed)
        assert_close(([cases.rows_of(x) for x in training], results), unsharded)
    assert {x.sharding.spec[0] for x in results.values()} == {"x"}


@pytest.mark.slow
def test_checkpoint_loads_on_other_devices(batches, unsharded, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    collection = cases.make_collection(make_mesh(4))
    training, _ = train(collection, start(collection), batches[:2])
    saved = unstack_tables(training)
    assert saved[0]["items"].addressable_shards[0].data.shape[0] < 10
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)

    def paths(tree):
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]

    assert "[1]['items'].slots['accumulator']" in paths(saved)
    for mesh in (make_mesh(3), None):
        other = cases.make_collection(mesh)
        like = list(jax.eval_shape(lambda other=other: start(other)))
        with ocp.StandardCheckpointer() as checkpointer:
            restored = checkpointer.restore(tmp_path / "step", unstack_tables(like), strict=False)
        assert paths(restored) == paths(saved)
        assert restored[0]["items"].is_fully_replicated == (mesh is None)
        loaded = stack_tables(restored, like)
        for ours, theirs in zip(loaded, training, strict=True):
            jax.tree.map(np.testing.assert_array_equal, cases.rows_of(ours), cases.rows_of(theirs))
        resumed, _ = train(other, loaded, batches[2:])
        assert_close([cases.rows_of(x) for x in resumed], unsharded[0])


def test_raw_checkpoint_opens_only_in_its_own_layout(tmp_path):
    """Twelve rows have the same shape on two and on three devices, in another order."""
    ocp = pytest.importorskip("orbax.checkpoint")
    features = {
        "a": FeatureConfig(TableConfig(12, 1, jax.nn.initializers.ones, name="a", sharded=True))
    }
    on_two, on_three = (TableCollection(features, mesh=make_mesh(n)).init(KEY) for n in (2, 3))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "raw", jax.tree.map(jnp.negative, on_two))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "raw", on_two)
        assert_close(unstack_tables(restored)["a"], -np.ones((12, 1)))
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "raw", on_three, strict=False)


def test_placement():
    """Small tables are whole, and the first ids of a large one lie on different devices."""
    configs = [TableConfig(size, 1, name=name) for name, size in [("big", 2**18 + 1), ("small", 9)]]
    collection = TableCollection({x.name: FeatureConfig(x) for x in configs}, mesh=make_mesh(4))
    rows = {x.name: np.arange(x.vocabulary_size, dtype=np.float32)[:, None] for x in configs}
    tables = stack_tables(rows, jax.eval_shape(collection.init, KEY))
    small, big = sorted(jax.tree.leaves(tables), key=len)
    assert small.is_fully_replicated and len(small.devices()) == 4
    firsts = [np.asarray(shard.data)[:2, 0].tolist() for shard in big.addressable_shards]
    assert firsts == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_no_device_holds_a_whole_table():
    height, mesh = 2**24 + 3, make_mesh(8)
    features = {x: FeatureConfig(TableConfig(height, 4, name=x)) for x in "ab"}
    collection = TableCollection(features, cases.ADAGRAD, mesh=mesh)
    like = jax.eval_shape(collection.init, KEY)

    def step(tables, state, ids):
        def loss_fn(tables):
            return sum(jnp.sin(x).sum() for x in collection.lookup(tables, ids).values())

        return collection.apply(jsparse.grad(loss_fn)(tables), state, tables)

    def largest_array(compiled):
        shapes = re.findall(r"32\[([\d,]+)\]", compiled.as_text())
        return max(math.prod(map(int, shape.split(","))) for shape in shapes)

    with jax.set_mesh(mesh):
        round_trip = jax.jit(lambda key: unstack_tables(collection.init(key)))
        assert largest_array(round_trip.lower(KEY).compile()) < 4 * height / 3
        ids = {"a": np.zeros(8, np.int32), "b": np.zeros((8, 2), np.int32)}
        arguments = (like, jax.eval_shape(collection.init_state, like), ids)
        donating = jax.jit(step, donate_argnums=(0, 1))
        assert donating.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 10**5
        assert "all_reduce" in lowered_for_tpu(donating, *arguments)
