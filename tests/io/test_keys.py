import pickle

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jsparse
from jsparse import io
from jsparse.tables import KeyIndex

USERS = [2**40 + 1, None, -(2**62), 2**40 + 2**32 + 1, 0]
ITEMS = [[2**33, 7], None, [None, 2**63 - 1], [], [2**33]]


def integers(keys):
    return np.ascontiguousarray(keys).view(np.int64)[..., 0].tolist()


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (np.int8([-1, -2, 3]), [-1, -2, 3]),
        (np.uint32([[2**32 - 1, 0]]), [[2**32 - 1, 0]]),
        (np.array([2**40, 1], ">i8")[::-1], [1, 2**40]),
        ([2**63, -1, None], [-(2**63), -1, -1]),
        (2**40, 2**40),
        ([], []),
        (jax.numpy.array([4, -1]), [4, -1]),
        (np.ma.array([5, 6], mask=[True, False]), [-1, 6]),
        (pd.Series([2**62 + 1, None], dtype="Int64"), [2**62 + 1, -1]),
        (pd.Series([2**40, None]), [2**40, -1]),
        (pd.Series([2**40, 3], dtype="category"), [2**40, 3]),
        (pa.chunked_array([[2**63 + 1], [None]], pa.uint64()), [1 - 2**63, -1]),
        (pa.array([[1, None], None], pa.list_(pa.int64(), 2)), [[1, -1], [-1, -1]]),
    ],
)
def test_an_integer_keeps_its_bits(ids, expected):
    keys = io.as_keys(ids)
    assert keys.dtype == np.uint32 and integers(keys) == expected
    assert integers(jax.jit(lambda x: x)(io.as_keys(keys))) == expected


def test_a_string_is_its_fingerprint():
    farmhash = pytest.importorskip("farmhash")
    expected = np.uint64([farmhash.fingerprint64(x) for x in ["é", "", "7"]]).view(np.int64)
    for words in (["é", "", "7", None], pa.array(["é".encode(), b"", b"7", None])):
        assert integers(io.as_keys(words)) == [*expected, -1]
    assert integers(io.as_keys(np.array(["é", ""]), padding="")) == [expected[0], -1]
    assert integers(io.as_keys([0, 1], padding=0)) == [-1, 1]


@pytest.mark.parametrize(
    ("ids", "message"),
    [([0.5], "strings or integers"), ([2.0**60], "Floats lose"), (pa.array([[1]]), "from_arrow")],
)
def test_what_is_no_id_is_refused(ids, message):
    with pytest.raises(TypeError, match=message):
        io.as_keys(ids)


def from_parquet():
    pq.write_table(pa.table({"user": USERS, "items": ITEMS}), "clicks.parquet")
    table = pq.read_table("clicks.parquet")
    data = {"user": io.as_keys(table["user"]), "items": io.from_arrow(table["items"], as_keys=True)}
    return io.batches(data, 3)


def from_tfrecord():
    bags = [[x for x in bag or [] if x is not None] for bag in ITEMS]
    examples = ({"user": x, "items": bag} for x, bag in zip(USERS, bags, strict=True))
    io.write_tfrecord("clicks.tfrecord", map(io.serialize_example, examples))
    features = {
        "user": io.FixedLenFeature([], int, -1, as_keys=True),
        "items": io.VarLenFeature(int, as_keys=True),
    }
    return io.read_examples("clicks.tfrecord", features, 3, capacity=4)


def from_examples():
    pairs = zip(USERS, ITEMS, strict=True)
    examples = [{"user": io.as_keys(x), "items": io.as_keys(bag or [])} for x, bag in pairs]
    return io.batch_examples(pickle.loads(pickle.dumps(examples)), 3, capacity=4, ragged=True)


def batched_again():
    return io.batch_examples((x for batch in from_parquet() for x in io.unbatch(batch)), 3)


@pytest.mark.parametrize("read", [from_parquet, from_tfrecord, from_examples, batched_again])
def test_keys_pass_through_every_batcher_and_padding_gets_no_row(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    index, users, bags = KeyIndex(9), [], []
    state = index.init()
    for batch in read():
        users += integers(batch.data["user"])
        state = index.assign(state, batch.data["user"])[2]
        rows, _, state = index.assign(state, batch.data["items"])
        owners, dense = integers(index.keys(state)), jsparse.to_dense(rows, default_value=-1)
        bags += [[owners[row] for row in bag if row >= 0] for bag in dense.tolist()]
    assert users == [-1 if x is None else x for x in (*USERS, None)]
    assert bags == [[2**33, 7], [], [2**63 - 1], [], [2**33], []]
    assert state.size == 7


def test_weights_follow_a_tensor_of_keys():
    keys = io.from_arrow([["a", None, "b"], ["c"]], as_keys=True)
    assert io.from_arrow([[1.0, 2.0, 3.0], [4.0]], like=keys).values.tolist() == [1, 3, 4]
    assert integers(io.as_keys(io.string_split(["a b", "c"])).values) == integers(keys.values)


def test_keys_are_never_taken_for_ids():
    bags = io.from_arrow([[2**40, 1]], as_keys=True)
    assert repr(bags) == "SparseTensor(keys[1, 2], capacity=2, {(0, 0): 1099511627776, (0, 1): 1})"
    with pytest.raises(TypeError, match="Keys are not ids"):
        jsparse.embedding_lookup_sparse(np.zeros((2, 2)), bags)
    with pytest.raises(TypeError, match="holds keys"):
        io.hash_bucket(io.as_keys([1]), 5)
    with pytest.raises(ValueError, match="only one"):
        io.from_arrow([[1]], as_keys=True, num_buckets=2)
