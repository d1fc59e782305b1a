"""Hashing, parsing and batching on one thread, against TensorFlow and the step that they feed."""

import functools
import itertools
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import tensorflow as tf

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import zipf_ids
from benchmarks.results import Row, print_table
from benchmarks.timing import race
from jsparse import io

HEIGHT, BAGS, BAG_LENGTH = 2_000_000, 4096, 32
NUM_STRINGS, NUM_RECORDS = 100_000, 1024


def hashing_row(work: str, container: str) -> Row:
    ids = np.random.default_rng(0).integers(0, 2**32, NUM_STRINGS)
    strings = [f"{x:08x}" for x in ids]
    objects = np.array(strings, object)
    # Each side's own packed strings, or the same Python objects for both.
    ours, theirs = {
        "packed": (pa.array(strings), tf.constant(strings)),
        "objects": (objects, objects),
        "list": (strings, strings),
    }[container]
    contenders = {
        "jsparse": lambda: io.hash_bucket(ours, HEIGHT),
        "TensorFlow": lambda: tf.strings.to_hash_bucket_fast(theirs, HEIGHT),
    }
    np.testing.assert_array_equal(*(np.asarray(run()) for run in contenders.values()))
    return Row(work, race(contenders))


def click_records(count: int) -> tuple[list[bytes], dict[str, Any]]:
    """Like Criteo's logs: 13 numbers and 26 short strings, a tenth of them missing."""
    rng = np.random.default_rng(0)

    def example() -> dict[str, Any]:
        fields: dict[str, Any] = {f"number{i}": rng.random() for i in range(13)}
        fields |= {f"category{i}": f"{rng.integers(2**32):08x}" for i in range(26)}
        return {name: fields[name] for name in rng.permutation(list(fields))[:35]}

    dtypes = {f"number{i}": np.float32 for i in range(13)}
    dtypes |= {f"category{i}": bytes for i in range(26)}
    return [io.serialize_example(example()) for _ in range(count)], dtypes


def bag_records(count: int) -> tuple[list[bytes], dict[str, Any]]:
    """A label, and four bags of ids that are 32 long on average."""
    rng = np.random.default_rng(0)
    dtypes = {"label": np.float32} | {f"bag{i}": np.int64 for i in range(4)}

    def example() -> dict[str, Any]:
        bags = {f"bag{i}": rng.integers(0, HEIGHT, rng.poisson(BAG_LENGTH)) for i in range(4)}
        return {"label": rng.random(), **bags}

    return [io.serialize_example(example()) for _ in range(count)], dtypes


def features_for(library: Any, dtypes: dict[str, Any]) -> dict[str, Any]:
    """Floats are dense with a default, and the rest are bags."""
    return {
        name: library.FixedLenFeature([], dtype, 0.0)
        if dtype is np.float32
        else library.VarLenFeature(tf.string if dtype is bytes else tf.int64)
        for name, dtype in dtypes.items()
    }


def parsing_row(work: str, make_records: Any) -> Row:
    records, dtypes = make_records(NUM_RECORDS)
    ours, theirs = features_for(io, dtypes), features_for(tf.io, dtypes)
    packed = tf.constant(records)
    graph = tf.function(lambda records: tf.io.parse_example(records, theirs))
    expected = graph(packed)
    for name, parsed in io.parse_example(records, ours).items():
        if isinstance(parsed, jsparse.SparseTensor):
            np.testing.assert_array_equal(parsed.indices, expected[name].indices)
            np.testing.assert_array_equal(parsed.values, expected[name].values.numpy())
        else:
            np.testing.assert_array_equal(parsed, expected[name])
    contenders = {
        "jsparse": lambda: len(io.parse_example(records, ours)),
        "TensorFlow eager": lambda: len(tf.io.parse_example(packed, theirs)),
        "tf.function": lambda: len(graph(packed)),
    }
    return Row(work, race(contenders))


def batching_row(work: str) -> Row:
    rng = np.random.default_rng(0)
    lengths = rng.poisson(BAG_LENGTH, 16 * BAGS)
    offsets = np.concatenate([[0], lengths.cumsum()])
    column = pa.ListArray.from_arrays(offsets, zipf_ids(rng, HEIGHT, offsets[-1]))
    data = (io.from_arrow(column), rng.standard_normal((len(lengths), 64), np.float32))
    epoch = functools.partial(io.batches, data, BAGS, seed=0, capacity="auto")
    optimizer, traces = jsparse.train.adagrad(0.01), []

    def loss_fn(table: Any, bags: Any, targets: Any) -> Any:
        traces.append(bags.shape)
        return ((jsparse.embedding_lookup_sparse(table, bags, combiner="sum") - targets) ** 2).sum()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table: Any, state: Any, batch: Any) -> Any:
        return optimizer.apply(jsparse.grad(loss_fn)(table, *batch.data), state, table)

    table = jax.numpy.zeros((HEIGHT, 64))
    state, ready = optimizer.init(table), jax.device_put(list(epoch()))

    def train() -> Any:
        nonlocal table, state
        for batch in ready:
            table, state = step(table, state, batch)
        return table

    seconds = race({"jsparse": lambda: sum(1 for _ in epoch()), "the Adagrad step": train}, 5)
    note = f"the step has every core, and was traced {len(traces)} time(s)"
    return Row(work, {name: total / len(ready) for name, total in seconds.items()}, note=note)


def streaming_row(work: str) -> Row:
    records, dtypes = bag_records(NUM_RECORDS)
    ours, theirs = features_for(io, dtypes), features_for(tf.io, dtypes)

    def stream(path: Path) -> int:
        return sum(int(batch.mask.sum()) for batch in io.read_examples(path, ours, NUM_RECORDS))

    def peak_megabytes(path: Path) -> float:
        tracemalloc.start()
        stream(path)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak / 1e6

    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        for path, copies in ((small, 10), (large, 100)):
            io.write_tfrecord(path, itertools.chain.from_iterable([records] * copies))
        dataset = tf.data.TFRecordDataset(str(small)).batch(NUM_RECORDS)
        dataset = dataset.map(lambda batch: tf.io.parse_example(batch, theirs))
        options = tf.data.Options()
        options.threading.private_threadpool_size = 1
        options.autotune.enabled = False
        dataset = dataset.with_options(options)
        contenders = {
            "jsparse": lambda: stream(small),
            "tf.data": lambda: sum(len(batch["label"]) for batch in dataset),
        }
        np.testing.assert_equal(*(run() for run in contenders.values()))
        peaks = f"{peak_megabytes(small):.1f} MB; {peak_megabytes(large):.1f} MB"
        return Row(work, race(contenders), note=f"Python's peak {peaks} for ten times the file")


def rows(only: str) -> Iterator[Row]:
    partial = functools.partial
    hashing, parsing = f"hash {NUM_STRINGS:,} strings", f"parse {NUM_RECORDS:,} records"
    measurements: dict[str, Any] = {
        f"{hashing}, from Arrow and from a tf.Tensor": partial(hashing_row, container="packed"),
        f"{hashing}, from an array of objects": partial(hashing_row, container="objects"),
        f"{hashing}, from a list": partial(hashing_row, container="list"),
        f"{parsing} of 4 bags": partial(parsing_row, make_records=bag_records),
        f"{parsing} of 39 scalars": partial(parsing_row, make_records=click_records),
        f"stream {10 * NUM_RECORDS:,} records of 4 bags from a file": streaming_row,
        f"batch {BAGS:,} shuffled bags of {BAG_LENGTH} ids": batching_row,
    }
    return (measure(work) for work, measure in measurements.items() if only in work)


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print_table("Input: on one thread", rows(parse_arguments(__doc__).only))
