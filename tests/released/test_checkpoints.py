"""What release 0.2 stored of a training run opens, and the run goes on from there."""

import gzip

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import tables

from helpers import assert_close
from released import stored_training as stored
from released.stored_training import FOLDER, KEYS, assert_same_run

pytestmark = pytest.mark.promotes

# Adagrad's first step from 1, with a rate of 0.5, an accumulator of 0.1 and a gradient of 1.
MOVED = 1 - 0.5 / np.sqrt(1.1)


def by_orbax(like):
    pytest.importorskip("orbax.checkpoint")
    return stored.read_checkpoint(FOLDER / "training.zip", like)


def by_orbax_unstacked(like):
    pytest.importorskip("orbax.checkpoint")
    own = {name: like[name] for name in ("served", "state", "changes")}
    by_table = stored.read_checkpoint(FOLDER / "unstacked.zip", tables.unstack_tables(own))
    assert_close(by_table["served"]["tables"]["days"], np.array([[MOVED], [MOVED], [1]]))
    assert by_table["served"]["index"]["users"]["keys"].tolist() == KEYS[:2].tolist()
    return stored.after_two_steps() | tables.stack_tables(by_table, own)


def by_flax(like):
    flax = pytest.importorskip("flax.serialization")
    return flax.from_bytes(like, gzip.decompress((FOLDER / "training.msgpack.gz").read_bytes()))


@pytest.mark.parametrize("restore", [by_orbax, by_orbax_unstacked, by_flax])
def test_training_and_its_deltas_go_on(restore, tmp_path):
    run = restore(stored.start())
    assert_same_run(run, stored.after_two_steps())
    assert stored.INDEX.find(run["index"], KEYS).tolist() == [0, -1, -1]
    for table in run["constants"]["quantized"].values():
        assert_close(table.dequantize(), np.array([[1, 16, 6]]))

    run = stored.step(jax.tree.map(jnp.asarray, run), 2)
    assert_same_run(run, stored.step(stored.after_two_steps(), 2))
    assert_close(run["wrappers"]["multi_steps"][0]["table"][:, 0], np.array([5, 5, 5, 6]) / 6)

    run["changes"].save_delta(tmp_path / "delta", run["served"])
    replica, collection = tables.Replica(FOLDER / "base.safetensors"), stored.collection()
    replica.apply(tmp_path / "delta")
    ids = collection.find(replica.tables["index"], {"user": KEYS, "day": np.arange(3)})
    rows = collection.lookup(replica.tables["tables"], ids)
    assert_close(rows["user"][:, 0], np.array([0, MOVED, MOVED]))  # The third evicted the first.
    assert_close(rows["day"][:, 0], np.full(3, MOVED))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU's executable")
def test_a_serialised_model_takes_our_pytrees():
    data = bytearray(gzip.decompress((FOLDER / "model.jax.gz").read_bytes()))
    arguments = stored.arguments_of_predict(stored.after_two_steps())
    by_key, by_row, product, size = jax.export.deserialize(data).call(*arguments)
    assert_close((by_key[:, 0], by_row[:, 0]), (np.array([MOVED, MOVED, 0]), np.array([MOVED, 0])))
    assert (product.tolist(), size) == ([3, 2], 1)


def test_interleaved_tables_keep_their_rows():
    rows = jsparse.tables.interleave(np.array([1, 2, 4097, 2**26 + 5]), 2**27)
    assert rows.tolist() == [2**26, 2**25, 2**26 + 1, 2**26 + 2**24 + 2**14]
