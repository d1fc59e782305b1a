import collections
import json
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jsparse
from jsparse.io import as_keys, mapped
from jsparse.tables import (
    FeatureConfig,
    KeyIndex,
    TableCollection,
    TableConfig,
    load,
    quantize,
    save,
    unstack_tables,
)

from helpers import assert_close, random_values
from tables import cases
from tables.serving_cases import assert_same_bits

IDS = np.array([[4, 0, -1], [2, 2, 5]], np.int32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tables.safetensors"


def test_a_pytree_comes_back_mapped_and_aligned(path, rng):
    tree = {
        "layers": [random_values(rng, (3, 5), jnp.bfloat16), jnp.array([True, False, True])],
        'odd "name"\n/é': quantize(random_values(rng, (6, 3)), 4),
        "count": jnp.int32(7),
        "empty": jnp.zeros((0, 4)),
        "strided": random_values(rng, (700, 4)).T,
    }
    save(path, tree)
    loaded = load(path)
    assert_same_bits(loaded, tree)
    for array in filter(np.size, jax.tree.leaves(loaded)):
        assert isinstance(array.base.base, mmap.mmap)
        assert jax.device_put(array).unsafe_buffer_pointer() == array.ctypes.data


def test_like_gives_the_containers(path):
    tree = collections.namedtuple("Model", ["users", "rest"])(jnp.ones(2), (None, jnp.zeros(3)))
    save(path, tree)
    assert_same_bits(load(path, like=tree), tree)
    with pytest.raises(ValueError, match=r"only one of it and `like` has 'rest\.1'"):
        load(path, like={"users": 0})


@pytest.mark.sweep(2)
@pytest.mark.parametrize("devices", [3, None])
def test_other_tools_and_other_collections_read_a_collection(devices, path, rng):
    mesh = devices and jax.make_mesh((devices,), ("x",), (jax.sharding.AxisType.Explicit,))
    trained = cases.make_collection(mesh)
    tables = jax.jit(trained.init)(cases.KEY)
    save(path, tables)
    by_name = safetensors.numpy.load_file(path)
    for name, table in jax.jit(unstack_tables)(tables).items():
        assert_close(by_name[name], np.asarray(table)[: cases.TABLES[name].vocabulary_size], 0)
    serving = TableCollection(cases.FEATURES)  # Without an optimiser it stacks otherwise.
    ids = {"seen": IDS, "user": IDS[0], "tags": IDS[:1]}
    rows = serving.lookup(load(path), ids)
    assert_close(rows["seen"][1], by_name["items"][IDS[1]].mean(axis=0))
    assert_close(rows["user"][:2], by_name["users"][IDS[0, :2]])
    other = TableCollection({"seen": FeatureConfig(TableConfig(11, 6, name="items"))})
    with pytest.raises(ValueError, match="must be Tables of this collection"):
        other.lookup(load(path), {"seen": IDS})


def test_an_index_comes_back_with_its_keys(path, rng):
    index, integers = KeyIndex(64, admit_after=2, evict="lfu"), rng.integers(2**62, size=50)
    state = index.init(as_keys(integers))
    save(path, {"users": state})
    loaded = load(path)["users"]
    assert_same_bits(loaded.chains[:2], state.chains[:2])
    assert index.find(loaded, as_keys([integers[7], 5])).tolist() == [7, -1]
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["users.keys"], integers)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("kind", ["ours", "quantised", "another tool's", "float64"])
def test_a_mapped_table_is_never_copied(kind, path, rng, monkeypatch):
    table = random_values(rng, (30_000, 3))
    if kind == "float64":
        np.save(path.with_suffix(".npy"), table.astype(float))
        loaded = np.load(path.with_suffix(".npy"), mmap_mode="r")
    elif kind == "another tool's":
        safetensors.numpy.save_file({"a": table[:1], "b": table}, path)
        loaded = load(path)["b"]
    else:
        save(path, quantize(table) if kind == "quantised" else table)
        loaded = load(path)

    def serve(ids):
        return jsparse.embedding_lookup_sparse(loaded, ids, combiner="sum")

    expected, before = (table[IDS] * (IDS >= 0)[..., None]).sum(axis=1), serve(IDS)
    closed_over = jax.jit(serve).lower(IDS)
    assert len(closed_over.as_text()) < len(table)
    assert_close([before, closed_over.compile()(IDS)], [expected] * 2, 0.03)
    assert_close(jax.export.export(jax.jit(serve))(IDS).call(IDS), before)
    monkeypatch.setattr(jnp, "asarray", lambda x, own=jnp.asarray: own(np.reshape(x, IDS.shape)))
    assert_close(serve(IDS), before)


def test_a_cut_or_damaged_file_is_refused(path, rng):
    save(path, {"table": random_values(rng, (3, 2)), "bias": random_values(rng, 3)})
    whole = path.read_bytes()
    damaged = [whole[:length] for length in range(0, len(whole), 7)] + [whole + b"\0"]
    damaged += [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=r"Cannot use .*tables\.safetensors: it is .*damaged"):
            load(path)
    assert load(path, verify=False)["table"].shape == (3, 2)  # The last damage is in the rows.


def test_a_newer_version_is_refused(path):
    mapped.write_tensors(path, {"format": "jsparse.tables", "version": 2}, [])
    with pytest.raises(ValueError, match="format version 2"):
        load(path)


def test_a_failed_write_keeps_the_old_file_and_a_new_one_spares_its_readers(path):
    def pieces():
        yield np.zeros(2)
        raise OSError("the disk is full")

    save(path, np.arange(4.0))
    old = load(path)
    with pytest.raises(OSError, match="full"):
        mapped.write_tensors(path, {}, [[mapped.Tensor("x", np.dtype(float), (4,), pieces())]])
    assert list(path.parent.iterdir()) == [path]
    assert load(path).tolist() == [0, 1, 2, 3]
    save(path, old + 1)
    assert (old.tolist(), load(path).tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a.b": 1.0, "a": {"b": 2.0}}, "both be named 'a.b'"),
        ({"__metadata__": 1.0}, "is taken"),
        ({"activation": json.dumps}, "'activation' is a function"),
        ({"x": np.ones(2, np.complex128)}, "cannot be saved"),
    ],
)
def test_what_cannot_be_saved(tree, message, path):
    with pytest.raises((TypeError, ValueError), match=message):
        save(path, tree)
    assert not list(path.parent.iterdir())
