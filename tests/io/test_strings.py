import subprocess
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


def test_a_pipeline_starts_no_back_end_and_the_import_needs_no_extra():
    program = """
import sys, jax
from jsparse import io
assert not {"pyarrow", "sklearn", "farmhash", "google_crc32c", "tensorflow"} & set(sys.modules)
jax.config.update("jax_platforms", "none_such")
record = io.serialize_example({"words": ["a"]})
io.pad_batch(io.parse_example([record], {"words": io.VarLenFeature(bytes, num_buckets=9)}))
io.batches(io.hash_bucket(io.string_split(["a b"]), 9), 2)[0], io.collate([[1]])
"""
    subprocess.run([sys.executable, "-c", program], check=True)
