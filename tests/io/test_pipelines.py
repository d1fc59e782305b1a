"""With Grain, and with TensorFlow at the other end."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import io

from helpers import assert_close, random_values

pytestmark = [pytest.mark.promotes, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
EXAMPLES = [{"ids": list(range(n % 4)), "n": n} for n in range(10)]


def assert_holds_the_examples(batches):
    assert {(b.data["ids"].shape, b.data["ids"].capacity) for b in batches} == {((4, 16), 16)}
    examples = [example for batch in batches for example in io.unbatch(batch)]
    found = [{"ids": example["ids"].values.tolist(), "n": example["n"]} for example in examples]
    assert sorted(found, key=lambda example: example["n"]) == EXAMPLES


def test_inside_grain():
    grain = pytest.importorskip("grain")
    collate = functools.partial(io.collate, batch_size=4, capacity=16)
    dataset = grain.MapDataset.source(EXAMPLES).shuffle(seed=0).batch(4, batch_fn=collate)
    assert_holds_the_examples(list(dataset.to_iter_dataset()))
    source = io.batches(io.collate(EXAMPLES, capacity=16).data, 4, seed=0, capacity=16)
    assert_holds_the_examples(list(grain.MapDataset.source(source).to_iter_dataset()))


@pytest.mark.parametrize(("name", "compression"), [("a", ""), ("a.gz", "GZIP"), ("a.zlib", "ZLIB")])
def test_tf_data_reads_our_records_and_feeds_our_batches(name, compression, tmp_path):
    tf = pytest.importorskip("tensorflow")
    io.write_tfrecord(tmp_path / name, map(io.serialize_example, EXAMPLES))
    features = {"ids": tf.io.VarLenFeature(tf.int64), "n": tf.io.FixedLenFeature([], tf.int64)}
    dataset = tf.data.TFRecordDataset(str(tmp_path / name), compression).batch(4)
    dataset = dataset.map(functools.partial(tf.io.parse_example, features=features))
    assert_holds_the_examples([io.pad_batch(x, 4, capacity=16, ragged=True) for x in dataset])


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, jnp.bfloat16, np.int32, np.uint8, bool, np.complex64]
)
def test_the_wire_form_goes_both_ways(dtype, rng):
    tf = pytest.importorskip("tensorflow")
    tensor = jsparse.SparseTensor(
        [[2, 1], [-1, 0], [0, 2], [2, 0]], random_values(rng, 4, dtype), (4, 3)
    )
    theirs = tf.io.deserialize_many_sparse(io.serialize_many_sparse(tensor), tf.as_dtype(dtype))
    parts = [x.numpy() for x in (theirs.indices, theirs.values, theirs.dense_shape)]
    assert_close(jsparse.SparseTensor(*parts), tensor)
    assert_close(io.deserialize_many_sparse(tf.io.serialize_many_sparse(theirs), dtype), tensor)
    # Where there is one value, this puts it in a typed field.
    one = [
        tf.make_tensor_proto(x).SerializeToString() for x in (parts[0][:1], parts[1][:1], parts[2])
    ]
    assert io.deserialize_many_sparse([one], dtype).values.tolist() == parts[1][:1].tolist()


def test_tensorflow_reads_our_strings():
    tf = pytest.importorskip("tensorflow")
    ours = io.serialize_many_sparse(io.string_split(["é b\0", ""]))
    values = tf.io.deserialize_many_sparse(ours, tf.string).values
    assert values.numpy().tolist() == ["é".encode(), b"b\0"]
