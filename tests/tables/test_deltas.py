import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import jsparse
from jsparse.io import as_keys
from jsparse.tables import Changes, Replica, load, quantize, save

from helpers import assert_close, random_values
from tables.key_cases import make_collection
from tables.serving_cases import Trainer, assert_same_bits

STORED = Path(__file__).parent / "fixtures" / "serving_1"


def updated(folder, convert=lambda tables: tables):
    replica = Replica(folder / "base")
    replica.tables = convert(replica.tables)
    for number in (1, 2):
        replica.apply(folder / f"delta{number}")
    return replica


@pytest.mark.promotes
@pytest.mark.parametrize(
    ("devices", "bits"), [(None, None), (None, 4), pytest.param(3, 8, marks=pytest.mark.slow)]
)
def test_a_base_and_its_deltas_equal_the_full_tables(devices, bits, tmp_path):
    mesh = devices and jax.make_mesh((devices,), ("x",), (jax.sharding.AxisType.Explicit,))
    trainer = Trainer(mesh)
    trainer.write_series(tmp_path, bits)
    assert trainer.tree["index"]["items"].evictions > 0
    base, full = (tmp_path / "base").read_bytes(), load(tmp_path / "full")
    assert_same_bits(updated(tmp_path).tables, full)
    assert_same_bits(updated(tmp_path, functools.partial(jax.tree.map, jnp.array)).tables, full)
    assert (tmp_path / "base").read_bytes() == base
    if bits is None:  # The server may quantise by itself.
        small = updated(tmp_path, lambda x: x | {"tables": quantize(x["tables"], 4)})
        assert_same_bits(small.tables["tables"], trainer.served(4)["tables"])


def test_the_files_of_version_1_are_read():
    replica, answer, collection = updated(STORED), np.load(STORED / "answer.npz"), make_collection()
    assert_same_bits(replica.tables, load(STORED / "full"))
    ids = collection.find(replica.tables["index"], {"bought": answer["keys"]})
    assert_close(collection.lookup(replica.tables["tables"], ids)["bought"], answer["rows"])


def moved(table, changes, row):
    grads = jsparse.IndexedSlices(jnp.ones((4, 2)), jnp.array([row, -1, row, 1000]), table.shape)
    return table + grads, changes.record(grads)


@pytest.fixture
def start(tmp_path, rng):
    table = jnp.array(random_values(rng, (1000, 2)))
    return table, Changes.init(table).save_base(tmp_path / "base", table)


@pytest.mark.sweep(2)
def test_a_delta_holds_just_the_changed_rows_and_is_applied_in_place(
    start, implementation, tmp_path
):
    table, changes = moved(*start, 7)
    table, changes = moved(table, changes.save_delta(tmp_path / "delta1", table), 3)
    changes.save_delta(tmp_path / "delta2", table)
    assert safetensors.numpy.load_file(tmp_path / "delta2")["table.rows"].tolist() == [3]
    replica = Replica(tmp_path / "base")
    mapped = replica.tables
    replica.apply(tmp_path / "delta1")
    assert replica.tables is mapped
    replica.save(tmp_path / "later")
    replica = Replica(tmp_path / "later")
    replica.tables = jnp.array(replica.tables)
    place = replica.tables.unsafe_buffer_pointer()
    replica.apply(tmp_path / "delta2")
    assert (replica.tables.unsafe_buffer_pointer(), replica.num_deltas) == (place, 2)
    assert_same_bits(replica.tables, table)


def test_any_but_the_next_delta_is_refused_and_changes_nothing(start, tmp_path):
    def write(prefix, table, changes, rows):
        for number, row in enumerate(rows, 1):
            table, changes = moved(table, changes, row)
            changes = changes.save_delta(tmp_path / f"{prefix}{number}", table)

    write("own", *start, [1, 2, 3])
    write("fork", *start, [4, 5])
    write("other", start[0], start[1].save_base(tmp_path / "other", start[0]), [1, 2])
    (tmp_path / "damaged").write_bytes((tmp_path / "own2").read_bytes()[:-1] + b"\x55")
    replica = Replica(tmp_path / "base")
    replica.apply(tmp_path / "own1")
    before = replica.tables.copy()
    for name, message in [
        ("own1", "delta 1, but the next must be 2. Skip it"),
        ("own3", "delta 3, but the next must be 2. Apply those before"),
        ("fork2", "follows another delta 1"),
        ("other2", "from another run"),
        ("damaged", "checksums do not match"),
        ("base", "not a saved jsparse.delta"),
    ]:
        with pytest.raises(ValueError, match=message):
            replica.apply(tmp_path / name)
        assert_same_bits(replica.tables, before)
    replica.tables = before[:999]
    with pytest.raises(ValueError, match=r"has the shape \[999, 2\]"):
        replica.apply(tmp_path / "own2")
    with pytest.raises(ValueError, match="it is a delta"):
        load(tmp_path / "own1")


def test_mistakes_of_the_trainer(start, tmp_path):
    table, changes = start
    with pytest.raises(ValueError, match="Row 0 of 'table' has changed, but was not recorded"):
        changes.save_delta(tmp_path / "delta", table * 0.99)
    with pytest.raises(ValueError, match="needs a base"):
        Changes.init(table).save_delta(tmp_path / "delta", table)
    with pytest.raises(ValueError, match=r"differs from the pytree that `Changes\.init` got"):
        changes.save_delta(tmp_path / "delta", table[:5])
    with pytest.raises(ValueError, match="`grads` has 'users'"):
        changes.record({"users": table})
    assert not (tmp_path / "delta").exists()
    save(tmp_path / "plain", table)
    with pytest.raises(ValueError, match="No delta can follow"):
        Replica(tmp_path / "plain")


@pytest.mark.promotes
def test_updates_record_what_accumulation_moves_later(tmp_path):
    tx = jsparse.train.multi_steps(jsparse.train.sgd(1.0), 2, capacity=4)
    tree = {"table": jnp.zeros((9, 2)), "frozen": jnp.ones((5, 2)), "count": jnp.zeros(3)}
    half = tree | {"table": tree["table"].astype(jnp.bfloat16)}
    state, changes = tx.init(tree["table"]), Changes.init(tree).save_base(tmp_path / "base", half)
    for number, row in enumerate([2, 6], 1):
        updates, state = tx.update(jsparse.IndexedSlices([[0.1, 0.3]], [row], (9, 2)), state)
        tree |= {"table": optax.apply_updates(tree["table"], updates), "count": tree["count"] + 1}
        changes = changes.record({"table": updates, "frozen": None})
        assert not changes.marks["frozen"].any()
        changes = changes.save_delta(tmp_path / f"delta{number}", tree)
    assert tree["table"][2, 0] != 0
    on_device = updated(tmp_path, functools.partial(jax.tree.map, jnp.array))
    assert_same_bits(on_device.tables, tree | {"table": tree["table"].astype(jnp.bfloat16)})


@pytest.mark.slow
def test_keys_that_are_written_outside_a_step_are_published(tmp_path):
    collection = make_collection()
    tables, index = collection.init(jax.random.key(0)), collection.init_index(jax.random.key(0))
    changes = Changes.init((tables, index)).save_base(tmp_path / "base", (tables, index))
    index, tables, _ = collection.write_keyed(index, "users", as_keys(["a"]), [[1] * 6], tables)
    changes.save_delta(tmp_path / "delta", (tables, index))
    replica = Replica(tmp_path / "base")
    replica.apply(tmp_path / "delta")
    ids = collection.find(replica.tables[1], {"user": as_keys(["b", "a"])})
    assert collection.lookup(replica.tables[0], ids)["user"].tolist() == [[0] * 6, [1] * 6]


def test_recording_costs_the_batch():
    table = jax.ShapeDtypeStruct((10**8, 8), np.float32)

    def step(changes, table, ids):
        return changes.record(jsparse.grad(lambda x: x[ids].sum())(table))

    arguments = (jax.eval_shape(Changes.init, table), table, np.zeros(4, np.int32))
    memory = jax.jit(step, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**4
    assert memory.alias_size_in_bytes > 10**8


def test_a_base_of_float64_takes_deltas_of_a_narrower_table(tmp_path):
    table = jnp.array([1.0, 2.0])
    changes = Changes.init(table).save_base(tmp_path / "base", np.array([1.0, 2.0]))
    grads = jsparse.IndexedSlices([1.0], [1], (2,))
    changes.record(grads).save_delta(tmp_path / "delta", jnp.array([1.0, 3.0]))
    replica = Replica(tmp_path / "base")
    replica.apply(tmp_path / "delta")
    assert (replica.tables.dtype, replica.tables.tolist()) == (np.float64, [1, 3])
