"""One exported model serves batches of any size, with or without jsparse."""

import dataclasses
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jsparse
from jsparse import SparseTensor, tables
from jsparse.io import as_keys
from jsparse.kernels.keys.host import chains_on_host
from jsparse.kernels.shared.backends import host_library

from helpers import assert_close, messy_tensor, random_values

HEIGHT, WIDTH = 9, 6
ITEMS = tables.TableConfig(HEIGHT, WIDTH, name="items")
USERS = tables.TableConfig(5, WIDTH, combiner="sum", name="users", keyed=True)
COLLECTION = tables.TableCollection(
    {
        "one": tables.FeatureConfig(ITEMS),
        "bag": tables.FeatureConfig(ITEMS),
        "tensor": tables.FeatureConfig(ITEMS),
        "sequence": tables.FeatureConfig(ITEMS, max_sequence_length=3),
        "user": tables.FeatureConfig(USERS),
    }
)
QUANTIZED = tables.QuantizedTable.from_packed(np.arange(108, dtype=np.uint8).reshape(9, 12) % 61)
# `b` is the batch, `n` the capacity, `l` a bag's length and `h` the table's height.
SHAPES = {
    "table": f"h, {WIDTH}",
    "padded": "b, l",
    "indices": "n, 2",
    "ids": "n",
    "weights": "n",
    "data": f"n, {WIDTH}",
    "x": f"b, {WIDTH}",
}


def inputs(rng, batch, capacity, length, height=HEIGHT):
    slots = messy_tensor(rng, (batch, length), capacity - 1, padding=1)
    return {
        "table": random_values(rng, (height, WIDTH)),
        "padded": rng.integers(-1, HEIGHT, (batch, length), np.int32),
        "indices": jnp.where(slots.entry_mask()[:, None], slots.indices, -1),  # For any shape.
        "ids": rng.integers(-1, HEIGHT, capacity, np.int32),
        "weights": slots.values,
        "data": random_values(rng, (capacity, WIDTH)),
        "x": random_values(rng, (batch, WIDTH)),
    }


def lookups(table, padded, indices, ids, weights, **_):
    bags = SparseTensor(indices, ids, padded.shape)
    in_reverse = SparseTensor(indices[::-1], weights[::-1], padded.shape)
    return [
        jsparse.embedding_lookup(table, padded, max_norm=1.0),
        jsparse.embedding_lookup_sparse(table, padded),
        jsparse.embedding_lookup_sparse(QUANTIZED, bags),
        QUANTIZED[padded],
        jsparse.embedding_lookup_sparse(table, SparseTensor.from_padded(padded), max_norm=1.0),
        jsparse.embedding_lookup_sparse(table, bags, in_reverse, "sqrtn"),
        jsparse.safe_embedding_lookup_sparse(table, bags, weights, default_id=1),
        jax.vmap(lambda x: jsparse.embedding_lookup_sparse(table, x[None]))(padded),
    ]


def segments(table, indices, ids, data, x, **_):
    names = ["sum", "mean", "sqrt_n", "max", "min", "prod", "logsumexp", "softmax"]
    return [
        *(getattr(jsparse, f"segment_{name}")(data, indices[:, 0], x.shape[0]) for name in names),
        jsparse.segment_sum(data[:, 0], indices[:, 0], x.shape[0]),
        jsparse.sparse_segment_mean(table, ids, indices[:, 0], x.shape[0]),
    ]


def products(table, indices, weights, x, **_):
    a = SparseTensor(indices, weights, (x.shape[0], table.shape[0]))
    return [
        a @ table,
        x.T @ a,
        jsparse.prepare(a) @ table[:, 0],
        a @ jnp.stack([table, 2 * table]),
        jsparse.sampled_matmul(x, table, a, transpose_b=True).values,
        jsparse.sparse_dense_matmul(a, table, reduce="max"),
        jsparse.graph.attend(a, jsparse.graph.additive_scores(a, x, table), table),
        jax.grad(lambda values: ((a.with_values(values) @ table) * x).sum())(weights),
    ]


def others(table, indices, weights, x, **_):
    a = SparseTensor(indices, weights, x.shape)
    square = jsparse.eye(WIDTH).with_values(table[0])
    return [
        jsparse.to_dense(jsparse.softmax(jsparse.coalesce(a))),
        jsparse.reduce_sum(jsparse.from_dense(x), axis=1),
        jsparse.to_dense(jsparse.sparse_sparse_matmul(a, square, capacity=64, on_error="nan")),
        jsparse.sparse_matmul(x, table.T, a_is_sparse=True),
    ]


def collection(padded, indices, ids, weights, **_):
    stacks = jax.eval_shape(COLLECTION.init, jax.random.key(0))
    stacks = jax.tree.map(lambda x: np.arange(x.size, dtype=x.dtype).reshape(x.shape), stacks)
    index = jax.eval_shape(COLLECTION.init_index, jax.random.key(0))
    state = index.shards[0].on_host(2, *chains_on_host(np.asarray(as_keys([3, 1])), 5))
    index = dataclasses.replace(index, states={"users": state})
    features = {
        "one": padded[:, 0],
        "bag": padded,
        "tensor": SparseTensor(indices, ids, padded.shape),
        "sequence": padded,
        "user": jnp.stack([padded, 0 * padded], axis=-1).astype(np.uint32),
    }
    return COLLECTION.lookup(stacks, COLLECTION.find(index, features), {"tensor": weights})


def exported_for_any_size(function, example, **options):
    specs = export.symbolic_args_specs(example, SHAPES)
    options["disabled_checks"] = jsparse.native_call_checks()
    return export.export(jax.jit(lambda given: function(**given)), **options)(specs)


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "function",
    [lookups, segments, products, pytest.param(others, marks=pytest.mark.slow), collection],
)
def test_symbolic_sizes_give_what_concrete_ones_do(function, implementation, rng):
    given = inputs(rng, batch=3, capacity=14, length=4, height=11)
    exported = exported_for_any_size(function, given)
    assert ("@jsparse_" in exported.mlir_module()) == (implementation == "native")
    assert_close(jax.jit(exported.call)(given), jax.jit(function)(**given))


def test_one_model_serves_one_example_and_more_than_a_chunk(rng):
    def serve(table, padded, **_):
        return jsparse.embedding_lookup_sparse(table, padded, combiner="sum")

    exported = exported_for_any_size(serve, inputs(rng, 2, 2, 2), platforms=["cpu", "cuda", "tpu"])
    for batch, length in [(1, 1), (5001, 5)]:
        given = inputs(rng, batch, 2, length)
        rows = given["table"][given["padded"]] * (given["padded"] >= 0)[..., None]
        assert_close(exported.call(given), rows.sum(axis=1))


def run_in_a_new_process(program, folder):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", f"import sys, jax, numpy as np\n{program}"]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return np.load(folder / "result.npy")


@pytest.mark.sweep(2)
@pytest.mark.parametrize("keeps_native_kernels", [False, True])
def test_a_new_process_runs_it(keeps_native_kernels, tmp_path, rng, monkeypatch):
    monkeypatch.delenv("JSPARSE_IMPLEMENTATION", raising=False)
    table = tables.quantize(random_values(rng, (HEIGHT, WIDTH)), 4)
    ids = rng.integers(-1, HEIGHT, (5, 3), np.int32)
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), np.int32)
    serve = jax.jit(lambda ids: jsparse.embedding_lookup_sparse(table, ids))
    if keeps_native_kernels and not host_library():
        pytest.skip("the native kernels were not built")
    with jsparse.use_implementation("native" if keeps_native_kernels else None):
        checks = jsparse.native_call_checks() if keeps_native_kernels else ()
        exported = export.export(serve, platforms=["cpu"], disabled_checks=checks)(spec)
    assert ("@jsparse_" in exported.mlir_module()) == keeps_native_kernels
    (tmp_path / "model").write_bytes(exported.serialize())
    program = f"""{"import jsparse" if keeps_native_kernels else "sys.modules['jsparse'] = None"}
model = jax.export.deserialize(bytearray(open("model", "rb").read()))
np.save("result", model.call(np.array({ids.tolist()}, np.int32)))"""
    assert_close(run_in_a_new_process(program, tmp_path), serve(ids))


def test_our_pytrees_are_serialised(rng):
    small = jax.eval_shape(lambda key: tables.quantize(COLLECTION.init(key)), jax.random.key(0))
    index = jax.eval_shape(COLLECTION.init_index, jax.random.key(0))
    tensor = jax.eval_shape(jsparse.prepare, messy_tensor(rng, (3, 4)))
    arguments = (small, index, tensor, tables.KeyRows(np.zeros(2, np.int32)))
    exported = export.export(jax.jit(lambda *parts: parts))(*arguments)
    assert export.deserialize(exported.serialize()).out_tree == jax.tree.structure(arguments)
    (batch,) = export.symbolic_shape("b")
    to_tensor = export.export(jax.jit(SparseTensor.from_padded))
    with pytest.raises(ValueError, match="make the tensor inside the model"):
        to_tensor(jax.ShapeDtypeStruct((batch, 2), np.int32)).serialize()


@pytest.mark.parametrize("name", ["my_code.SparseTensor", "jsparse.SparseTensor"])
def test_a_program_for_0_1_may_still_register_a_tensor(name):
    export.register_pytree_node_serialization(
        SparseTensor,
        serialized_name=name,
        serialize_auxdata=lambda shape: json.dumps(shape).encode(),
        deserialize_auxdata=lambda data: tuple(json.loads(data)),
    )
    tensor = SparseTensor([[0, 1]], [2.0], (1, 3))
    data = export.export(jax.jit(lambda a: a.values))(tensor).serialize()
    assert b"jsparse.SparseTensor" in data
    as_it_stored = data.replace(b"jsparse.SparseTensor", name.encode())
    assert export.deserialize(as_it_stored).call(tensor).tolist() == [2]
