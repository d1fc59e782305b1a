import jax
import numpy as np
import pytest

from jsparse import io
from jsparse.io import FixedLenFeature, SparseFeature, VarLenFeature
from jsparse.io.example_columns import _decode_each, _decode_gathered

pytestmark = pytest.mark.usefixtures("implementation")


def parse(examples, **features):
    return io.parse_example(map(io.serialize_example, examples), features)


def test_records_that_tensorflow_wrote(fixtures):
    records = list(io.read_tfrecord(fixtures / "by_tensorflow.tfrecord"))
    features = {
        "ids": VarLenFeature(np.int64),
        "words": VarLenFeature(bytes),
        "y": FixedLenFeature([1], np.float32, -1),
    }
    with jax.enable_x64():
        parsed = io.parse_example(records, features)
    assert parsed["ids"].shape == (2, 3) and parsed["ids"].values.tolist() == [7, -2, 2**40]
    assert parsed["words"].indices.tolist() == [[0, 0], [0, 1], [1, 0]]
    assert parsed["words"].values.tolist() == [b"a", b"", b"\xff"]
    assert parsed["y"].tolist() == [[0.5], [-1.0]]
    with pytest.raises(ValueError, match="`ids` holds 1099511627776"):
        io.parse_example(records, features)


def test_defaults_and_hashing():
    parsed = parse(
        [{"m": np.eye(2), "s": "a\0", "id": 2**40, "bag": ["é", "a"]}, {"m": None, "other": 1}],
        m=FixedLenFeature([2, 2], float, [1, 2, 3, 4]),
        s=FixedLenFeature([], str, "none"),
        id=FixedLenFeature([], int, -5, num_buckets=1000),
        bag=VarLenFeature(bytes, num_buckets=1000),
    )
    assert parsed["m"].tolist() == [[[1, 0], [0, 1]], [[1, 2], [3, 4]]]
    assert parsed["s"].tolist() == [b"a\0", b"none"]
    assert parsed["id"].tolist() == [378, 816] and parsed["bag"].values.tolist() == [25, 939]


def test_a_sparse_feature_is_sorted():
    examples = [{}, {"i": [1, 0, 1], "j": [2, 9, 0], "v": [1.0, 2.0, 3.0]}]
    x = parse(examples, x=SparseFeature(["i", "j"], "v", float, [2, 10]))["x"]
    assert x.shape == (2, 2, 10) and x.values.tolist() == [2, 3, 1]
    assert x.indices.tolist() == [[1, 0, 9], [1, 1, 0], [1, 1, 2]]


def test_padding_stays_padding_when_it_is_hashed():
    parsed = parse(
        [{"id": -5, "bag": [-5, -1]}, {}],
        id=FixedLenFeature([], int, -1, num_buckets=1000, padding=-1),
        bag=VarLenFeature(int, num_buckets=1000, padding=-1),
    )
    assert parsed["id"].tolist() == parsed["bag"].values.tolist() == [816, -1]


def test_feature_lists_of_a_sequence_example():
    # By TensorFlow: the context {"user": 3}, and the feature lists {"ids": [[7], [], [2, 5]]}.
    record = bytes.fromhex(
        "0a0f0a0d0a047573657212051a030a0103"
        "121c0a1a0a0369647312130a051a030a01070a021a000a061a040a020205"
    )
    features = {"ids": VarLenFeature(int), "user": FixedLenFeature([], int)}
    parsed = io.parse_example([record, io.serialize_example({"ids": 9, "user": 4})], features)
    assert parsed["user"].tolist() == [3, 4] and parsed["ids"].values.tolist() == [7, 2, 5, 9]
    assert parsed["ids"].indices.tolist() == [[0, 0], [0, 2], [0, 3], [1, 0]]
    dense = io.parse_example([record], {"ids": FixedLenFeature([3], int, 0)})["ids"]
    assert dense.tolist() == [[7, 2, 5]]
    with pytest.raises(ValueError, match="holds 'ids' as int64"):
        io.parse_example([record], {"ids": VarLenFeature(float)})


def test_another_message_is_no_empty_example():
    tensor_proto = bytes.fromhex("080912041202080122080400000000000000")
    with pytest.raises(ValueError, match=r"Record 1 .* is not a tf\.train\.Example"):
        io.parse_example([b"", tensor_proto], {"ids": VarLenFeature(int)})


def test_no_records():
    parsed = parse([], x=VarLenFeature(int), y=FixedLenFeature([2], bytes))
    assert parsed["x"].shape == (0, 0) and parsed["y"].shape == (0, 2)


def test_other_legal_layouts():
    joined = io.serialize_example({"x": [1]}) + io.serialize_example({"x": [2, 3]})
    unpacked = bytes.fromhex("0a0d0a0b0a017812061a0408040805")
    value_first = bytes.fromhex("0a0c0a0a12051a030a01060a0178")
    no_value = bytes.fromhex("0a050a030a0178")
    for record, values in [
        (joined, [2, 3]),
        (unpacked, [4, 5]),
        (value_first, [6]),
        (no_value, []),
    ]:
        assert io.parse_example([record], {"x": VarLenFeature(int)})["x"].values.tolist() == values


@pytest.mark.parametrize(
    ("feature", "second", "message"),
    [
        (FixedLenFeature([], int), {}, "Record 1 .* 0 values of 'x'.*default_value"),
        (FixedLenFeature([], int, 0), {"x": [1, 2]}, "Record 1 .* 2 values of 'x'"),
        (FixedLenFeature([], int, 0.5), {}, "default_value 0.5"),
        (VarLenFeature(int), {"x": 1.5}, "Record 1 .* as float32.*int64"),
        (FixedLenFeature([], int, "0"), {}, "default_value '0'"),
        (VarLenFeature(bool), {}, "has dtype"),
        (SparseFeature("x", "v", float, 3), {"x": 3, "v": 1.0}, "Record 1 .* has 3 in 'x'"),
        (SparseFeature("x", "v", float, 3), {"x": 0}, "Record 1 .* one index for each value"),
        (int, {}, "must be a FixedLenFeature"),
    ],
)
def test_errors_name_the_record_and_the_feature(feature, second, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parse([{"x": 1, "v": 1.0}, second], x=feature)


@pytest.mark.parametrize("value", [2**63, [2**63, -1], ["a", 1], 1j, [[1], []]])
def test_values_that_a_record_cannot_hold_are_refused(value):
    with pytest.raises((TypeError, ValueError), match=r"example\['x'\]"):
        io.serialize_example({"x": value})


@pytest.mark.parametrize("implementation", ["native"], indirect=True)
def test_the_native_loop_agrees_with_protobuf_on_damaged_records(damage):
    kinds = {"ids": "int64", "x": "float32", "words": "bytes"}
    good = io.serialize_example({"ids": [1, -2, 300], "x": [0.5, 2.0], "words": ["a" * 130, ""]})
    taken = 0
    for record in damage(good, 4000):
        records = [good, record, good]
        try:
            expected = _decode_each(records, kinds, str)
        except ValueError as error:
            assert str(error).startswith("1 ") and _decode_gathered(records, kinds) is None
            continue
        if gathered := _decode_gathered(records, kinds):
            taken += 1
            np.testing.assert_equal(gathered, expected)
    assert taken > 500
