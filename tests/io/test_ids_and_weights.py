"""Ids and weights with nulls anywhere, through every reader and batcher, pool as a loop does."""

import itertools
import random

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import jsparse
from jsparse import io
from jsparse.io.messages import messages

TABLE = np.float32([1, 10, 100, 1000, 10000])
ROWS, BATCH_SIZE, CAPACITY = 7, 4, 16
IDS, WEIGHTS = pa.list_(pa.int64()), pa.list_(pa.float32())


@jax.jit
def pooled(ids, weights):
    return [jsparse.embedding_lookup_sparse(TABLE, ids, weights, x) for x in ("sum", "mean")]


def pooled_by_a_loop(ids, weights):
    total = mass = 0
    for id, weight in zip(ids or [], weights or [], strict=False):
        if id not in (None, -1) and weight is not None:
            total, mass = total + weight * TABLE[id], mass + weight
    return total, total / (mass or 1)


def generated(seed):
    rng = random.Random(seed)

    def bag(length, choices):
        return None if rng.random() < 0.15 else rng.choices([None, None, *choices], k=length)

    lengths = rng.choices(range(5), k=ROWS)
    return [[bag(n, choices) for n in lengths] for choices in (range(-1, 5), [0.5, 1.0, 2.0, 3.0])]


def pairs_of(ids, weights):
    return [
        list(itertools.zip_longest(x or [], y or [])) for x, y in zip(ids, weights, strict=True)
    ]


def from_columns(ids, weights, path):
    return io.from_arrow(pa.array(ids, IDS)), io.from_arrow(pa.array(weights, WEIGHTS))


def with_like(ids, weights, path):
    tensor = io.from_arrow(ids, vocabulary=io.Vocabulary(range(5)), padding=-1)
    return tensor, io.from_arrow(pa.array(weights, WEIGHTS), like=tensor)


def from_parquet(ids, weights, path):
    table = pa.table({"ids": pa.array(ids, IDS), "weights": pa.array(weights, WEIGHTS)})
    pa.parquet.write_table(table, path, row_group_size=3)
    return tuple(pa.parquet.read_table(path).columns)


def from_pandas(ids, weights, path):
    return pd.Series(ids), pa.array(weights, WEIGHTS).to_pandas()


def from_structs(ids, weights, path):
    kind = pa.list_(pa.struct({"id": pa.int64(), "weight": pa.float32()}))
    return tuple(io.from_arrow(pa.array(pairs_of(ids, weights), kind)).values())


def from_archives(ids, weights, path):
    def stored(tensor):
        io.save(path, tensor)
        return io.deserialize_many_sparse(
            io.serialize_many_sparse(io.load(path, on_host=True)), tensor.dtype
        )

    return tuple(map(stored, from_columns(ids, weights, path)))


FEATURES = {"ids": io.VarLenFeature(int), "weights": io.VarLenFeature(float)}


def sequence_example(ids, weights):
    def steps(bag):
        features = (messages().Example.FromString(io.serialize_example({"": x})) for x in bag or [])
        return {"steps": [x.features.entries[0].value for x in features]}

    entries = [{"key": b"ids", "value": steps(ids)}, {"key": b"weights", "value": steps(weights)}]
    return messages().Example(lists={"entries": entries}).SerializeToString()


def from_records(ids, weights, path):
    return tuple(io.parse_example(map(sequence_example, ids, weights), FEATURES).values())


def assert_pooled_as_by_a_loop(batches, ids, weights):
    found = []
    for batch in batches:
        # One shape and dtype for all, so that the lookup compiles once.
        tensors = [
            jsparse.SparseTensor(x.indices, x.values.astype(dtype), (BATCH_SIZE, CAPACITY))
            for x, dtype in zip(
                jax.tree.leaves(batch.data, io.padding.is_tensor), "if", strict=True
            )
        ]
        found += np.transpose(pooled(*tensors))[batch.mask].tolist()
    np.testing.assert_allclose(found, list(map(pooled_by_a_loop, ids, weights)), rtol=1e-6)


def in_slices(data):
    return io.batches(data, BATCH_SIZE, capacity=CAPACITY)


def in_a_stream(data):
    return io.batch_examples(io.unbatch(data), BATCH_SIZE, capacity=CAPACITY, ragged=True)


def padded_again(data):
    for batch in io.batches(data, BATCH_SIZE, capacity="auto"):
        yield io.pad_batch(batch.data, capacity=CAPACITY, ragged=True)._replace(mask=batch.mask)


@pytest.mark.parametrize("batcher", [in_slices, in_a_stream, padded_again])
@pytest.mark.parametrize(
    "read",
    [from_columns, with_like, from_parquet, from_pandas, from_structs, from_archives, from_records],
)
def test_every_reader_through_every_batcher(read, batcher, tmp_path):
    for seed in range(10):
        ids, weights = generated(seed)
        assert_pooled_as_by_a_loop(batcher(read(ids, weights, tmp_path / "a")), ids, weights)


def test_streams_of_lists_and_of_records(tmp_path):
    for seed in range(20):
        ids, weights = generated(seed)
        lists = io.batch_examples(zip(ids, weights, strict=True), BATCH_SIZE, capacity=CAPACITY)
        assert_pooled_as_by_a_loop(lists, ids, weights)
        io.write_tfrecord(tmp_path / "a", map(sequence_example, ids, weights))
        records = io.read_examples(tmp_path / "a", FEATURES, BATCH_SIZE, capacity=CAPACITY)
        assert_pooled_as_by_a_loop(records, ids, weights)


def test_a_sparse_feature_refuses_steps_that_do_not_pair_off():
    features = {"x": io.SparseFeature("ids", "weights", float, 5)}
    parsed = io.parse_example([sequence_example([4, None, 2], [1.0, None, 3.0])], features)["x"]
    assert (parsed.indices.tolist(), parsed.values.tolist()) == ([[0, 2], [0, 4]], [3, 1])
    with pytest.raises(ValueError, match=r"Record 1 .* empty steps.*VarLenFeature"):
        io.parse_example([b"", sequence_example([4, None, 2], [1.0, 3.0, None])], features)


def test_from_lists_takes_a_missing_row_but_no_missing_id():
    assert jsparse.SparseTensor.from_lists([None, [4]], on_host=True).indices.tolist() == [[1, 0]]
    with pytest.raises(TypeError, match=r"NoneType.*from_arrow"):
        jsparse.SparseTensor.from_lists([[None, 4]])
