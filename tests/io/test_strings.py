import sys

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jsparse
from jsparse import io

# TensorFlow's ids for 1,000 buckets.
STRINGS = ["a", "é", "-5", "18446744073709551615", "1099511627776", ""]
IDS = [939, 25, 816, 233, 378, 263]


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.array,
        pd.Series,
        pd.Categorical,
        pa.array,
        lambda x: [s.encode() for s in x],
        lambda x: [x[0].encode(), *x[1:]],
        lambda x: np.array(x, np.dtypes.StringDType()),
        lambda x: pa.array(x, pa.string_view()),
        lambda x: pa.array(["cut", *x])[1:],
        lambda x: pa.chunked_array([x[:2], x[2:]]),
        lambda x: pd.Series(x, index=range(9, 3, -1), dtype=object),
    ],
)
def test_every_container_hashes_as_tensorflow_does(container, implementation):
    ids = io.hash_bucket(container(STRINGS), 1000)
    assert ids.dtype == np.int32 and ids.tolist() == IDS


def test_integers_hash_as_decimal_strings():
    assert io.hash_bucket(np.array([-5, 2**40]), 1000).tolist() == [816, 378]
    assert io.hash_bucket([2**64 - 1, 2**40], 1000).tolist() == [233, 378]
    assert io.hash_bucket(jax.numpy.array([[-5]]), 1000).tolist() == [[816]]


def test_missing_values_become_padding():
    assert io.hash_bucket(["a", None, np.nan], 1000).tolist() == [939, -1, -1]
    assert io.hash_bucket(pd.Series([-5, None], dtype="Int64"), 1000).tolist() == [816, -1]
    assert io.hash_bucket(pd.Series([np.nan]), 1000).tolist() == [-1]


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.int8,
        np.float64,
        jax.numpy.array,
        pd.DataFrame,
        lambda x: pa.array(x, pa.list_(pa.int64(), 3)),
        lambda x: np.array(x).astype(str),
    ],
)
def test_padding_stays_padding(container):
    padded, vocabulary = container([[-5, -1, -1]]), io.Vocabulary([7, -5])
    assert io.hash_bucket(padded, 1000, padding=-1).tolist() == [[816, -1, -1]]
    assert io.hash_bucket(padded, 1000).tolist() == [[816, 430, 430]]
    assert vocabulary.lookup(padded, padding=-1).tolist() == [[1, -1, -1]]
    assert io.Vocabulary.from_data(padded, padding=-1).tokens == (b"-5",)


def test_padding_in_strings_columns_and_masks():
    assert io.hash_bucket(["a", "", None], 1000, padding="").tolist() == [939, -1, -1]
    assert io.hash_bucket(np.ma.masked_less([[-5, -9]], -5), 1000).tolist() == [[816, -1]]
    assert io.from_arrow([[-5, -1]], num_buckets=1000, padding=-1).values.tolist() == [816, -1]
    ids = io.from_arrow([["a", ""]], vocabulary=io.Vocabulary(["a"]), padding="")
    assert ids.values.tolist() == [0, -1]
    with pytest.raises(TypeError, match="`padding` is True"):
        io.hash_bucket([1], 9, padding=True)


def test_padding_is_not_crossed():
    ids, other = np.int32([[4, -1], [-1, 0]]), np.uint8([[255], [3]])
    plain = jsparse.cross_hashed([ids, other], 1000).values
    run = jax.jit(lambda *inputs: jsparse.cross_hashed(inputs, 1000, padding=-1))
    assert run(ids, other).values.tolist() == [plain[0], -1, -1, plain[3]]
    words = jsparse.cross([[["a", ""], ["", "b"]], other], padding="")
    assert words.values.tolist() == ["a_X_255", "b_X_3"]
    assert words.indices.tolist() == [[0, 0], [1, 0]]


def test_hashing_keeps_shapes_and_slots():
    assert io.hash_bucket("a", 1000).shape == ()
    assert io.hash_bucket([[], []], 1000).shape == (2, 0)
    assert io.hash_bucket(pd.DataFrame({"x": ["a"], "y": ["é"]}), 1000).tolist() == [[939, 25]]
    ids = io.hash_bucket(jsparse.SparseTensor.from_lists([[], ["é", "a"]], capacity=3), 1000)
    assert ids.capacity == 3 and ids.to_scipy().toarray().tolist() == [[0, 0, 0], [25, 939, 0]]


@pytest.mark.parametrize(
    ("strings", "buckets", "message"),
    [
        (["a"], 0, "from 1"),
        (["a"], 2**31 + 1, "64-bit mode"),
        ([1.5], 9, "strings or integers"),
        (np.float32([2**24]), 9, "Floats lose large ids"),
        (["a", 1], 9, "one type"),
        ([2**64], 9, "fit in 64 bits"),
        ([["a"], ["b", "c"]], 9, "from_arrow"),
    ],
)
def test_hashing_refuses(strings, buckets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        io.hash_bucket(strings, buckets)


def test_traced_input_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda ids: io.hash_bucket(ids, 9))(np.arange(2))


@pytest.mark.parametrize(
    ("strings", "options", "rows"),
    [
        ([" a \t b\n", "", "c\u00a0d\x1ce", None], {}, [["a", "b"], [], ["c\u00a0d\x1ce"], []]),
        (["a,,b,", ""], {"sep": ","}, [["a", "", "b", ""], [""]]),
        ([b"a<>b<>c\0"], {"sep": "<>", "maxsplit": 1}, [[b"a", b"b<>c\0"]]),
        (pa.array(["a b", None]), {"sep": ""}, [["a", "b"], []]),
        # As TensorFlow gives them.
        (["a ", " a b ", " ", "a"], {"maxsplit": 1}, [["a", ""], ["a", "b "], [], ["a", ""]]),
        (["a,b,", "a,"], {"sep": ",", "maxsplit": 2}, [["a", "b", ""], ["a", ""]]),
        ([" a ", ""], {"maxsplit": 0}, [[" a "], [""]]),
    ],
)
def test_split(strings, options, rows):
    tokens = io.string_split(strings, **options)
    assert tokens.shape == (len(rows), max(map(len, rows)))
    assert tokens.indices.tolist() == [[i, j] for i, x in enumerate(rows) for j in range(len(x))]
    assert tokens.values.tolist() == [token for row in rows for token in row]


def test_split_adds_an_axis_to_any_shape():
    assert io.string_split("a b").indices.tolist() == [[0], [1]]
    assert io.string_split([["", "a"], ["b", ""]]).indices.tolist() == [[0, 1, 0], [1, 0, 0]]
    assert io.string_split([]).shape == (0, 0)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"pyarrow.*jsparse\[io\]"):
        io.from_arrow([[1]])
