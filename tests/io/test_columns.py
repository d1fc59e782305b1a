import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet
import pytest

from jsparse import io

ROWS = [[7, 2], None, [], [None, 5]]


class Exported:
    """All that a Polars series shows of itself to Arrow."""

    null_count = None

    def __init__(self, chunks):
        self.__arrow_c_stream__ = chunks.__arrow_c_stream__


def entries(tensor):
    return dict(zip(map(tuple, tensor.indices.tolist()), tensor.values.tolist(), strict=True))


@pytest.mark.parametrize(
    "column",
    [
        ROWS,
        pa.array(ROWS, pa.large_list(pa.uint8())),
        pa.array(ROWS, pa.list_view(pa.int64())),
        pa.array([[1], *ROWS, [3]])[1:-1],
        pa.chunked_array([ROWS[:1], ROWS[1:]]),
        pd.Series([[7, 2], np.nan, [], [None, 5]]),
        pa.array([[7, 2], None, None, [None, 5]], pa.list_(pa.int32(), 2)),
        Exported(pa.chunked_array([ROWS])),
        pa.array(ROWS).to_pandas(),
        # The null hides a value.
        pa.ListArray.from_arrays(
            [0, 2, 3, 3, 5], [7, 2, 9, None, 5], mask=pa.array([False, True, False, False])
        ),
    ],
)
def test_lists(column):
    bags = io.from_arrow(column)
    assert bags.shape == (4, 2) and entries(bags) == {(0, 0): 7, (0, 1): 2, (3, 1): 5}


def test_lists_of_lists_and_columns_without_values():
    nested = io.from_arrow([[[1.5], []], [[], None, [2.5, 3.5]]])
    assert nested.shape == (2, 3, 2) and nested.dtype == np.float32
    assert entries(nested) == {(0, 0, 0): 1.5, (1, 2, 0): 2.5, (1, 2, 1): 3.5}
    assert io.from_arrow([[], None]).shape == (2, 0)
    assert io.from_arrow(pa.chunked_array([], pa.string()), num_buckets=9).shape == (0, 1)


def test_strings_from_parquet_and_csv(tmp_path):
    pa.parquet.write_table(pa.table({"tags": [["a", "é"], None]}), tmp_path / "p")
    tags = pa.parquet.read_table(tmp_path / "p")["tags"]
    assert entries(io.from_arrow(tags)) == {(0, 0): "a", (0, 1): "é"}
    assert entries(io.from_arrow(tags, num_buckets=1000)) == {(0, 0): 939, (0, 1): 25}
    assert entries(io.from_arrow(tags, vocabulary=io.Vocabulary(["é"]))) == {(0, 0): 1, (0, 1): 0}
    (tmp_path / "c").write_text("y,tag\n1,\n0,a\n")
    options = pa.csv.ConvertOptions(strings_can_be_null=True, auto_dict_encode=True)
    table = pa.csv.read_csv(tmp_path / "c", convert_options=options)
    for column in (table["tag"], pd.read_csv(tmp_path / "c")["tag"]):
        assert entries(io.from_arrow(column, num_buckets=1000)) == {(1, 0): 939}


VIEWS = pa.array(["a", None, "é"], pa.string_view())


@pytest.mark.parametrize(
    "column",
    [
        VIEWS,
        pa.DictionaryArray.from_arrays([0, None, 2], VIEWS),
        pa.chunked_array([pa.DictionaryArray.from_arrays([i], VIEWS) for i in range(3)]),
        pa.ListArray.from_arrays([0, 1, 2, 3], VIEWS),
        pa.compute.run_end_encode(["a", None, "é"]),
        pa.array(["a", None, "é"], pa.json_()),
        Exported(pa.chunked_array([VIEWS])),
    ],
)
def test_strings_of_every_arrow_type(column):
    assert entries(io.from_arrow(column)) == {(0, 0): "a", (2, 0): "é"}
    assert entries(io.from_arrow(column, num_buckets=1000)) == {(0, 0): 939, (2, 0): 25}
    assert io.Vocabulary.from_data(column).tokens == (b"a", "é".encode())


@pytest.mark.slow
def test_over_2_gib_of_strings_in_chunks():
    word = "a" * 2**20
    column = pa.chunked_array([pa.array([[word]] * 64)] * 33)
    ids = io.from_arrow(column, num_buckets=1000)
    assert ids.values.tolist() == [io.hash_bucket(word, 1000)] * 64 * 33


PAIRS = [[(7, 0.5), (2, None)], None, [(5, 2.0)]]


@pytest.mark.parametrize(
    "kind",
    [
        pa.map_(pa.int64(), pa.float64()),
        pa.large_list(pa.struct({"key": pa.int64(), "value": pa.float64()})),
    ],
)
def test_maps_and_lists_of_structs(kind):
    column = pa.chunked_array(
        [pa.array([[(1, 1.0)], *PAIRS[:2]], kind)[1:], pa.array(PAIRS[2:], kind)]
    )
    for fields in (io.from_arrow(column), io.batches(column, 3)[0].data):
        assert entries(fields["key"]) == {(0, 0): 7, (2, 0): 5}
        assert entries(fields["value"]) == {(0, 0): 0.5, (2, 0): 2}
    with pytest.raises(TypeError, match="Choose one with `field=`"):
        io.from_arrow(column, num_buckets=9)
    ids = io.from_arrow(column, field="key", vocabulary=io.Vocabulary([2, 5, 7]))
    assert ids.values.tolist() == [2, 0, 1]
    assert io.from_arrow(column, field="value", like=ids).values.tolist() == [0.5, 0, 2]


def test_batches_take_columns():
    pairs = pa.list_(pa.int64(), 2)
    data = {
        "fixed": pa.chunked_array([pa.array([[9, 9], [1, 2]], pairs)[1:], [[3, 4]]], pairs),
        "gaps": pa.array([None, [5, None]], pairs),
        "lists": pd.Series([[6], None]),
        "struct": pa.array([{"x": 0.5}, None]),
        "views": pa.chunked_array([VIEWS[2:]] * 2),
    }
    (batch,) = io.batches(data, 2)
    assert batch.data["fixed"].tolist() == [[1, 2], [3, 4]]
    assert batch.data["gaps"].tolist() == [[-1, -1], [5, -1]]
    assert entries(batch.data["lists"]) == {(0, 0): 6}
    np.testing.assert_array_equal(batch.data["struct"]["x"], [0.5, np.nan])
    assert batch.data["views"].tolist() == ["é", "é"]
    with pytest.raises(ValueError, match=r"\['views'\]` holds nulls.*from_arrow"):
        io.batches({"views": VIEWS}, 2)


def test_64_bit_ids_are_hashed_or_refused():
    assert io.from_arrow([[2**40], None], num_buckets=1000).values.tolist() == [378]
    assert io.from_arrow([[2**64 - 1], None], num_buckets=1000).values.tolist() == [233]
    with pytest.raises(ValueError, match="1099511627776, which does not fit"):
        io.from_arrow([[2**40], None])


def test_64_bit_ids_are_kept_in_64_bit_mode(x64):
    assert io.from_arrow([2**60 + 1, None]).values.tolist() == [2**60 + 1]


@pytest.mark.parametrize("column", [[{"a": 1}], pa.table({"a": [1]}), "text", {"a": [1]}])
def test_other_things_are_refused(column):
    with pytest.raises(TypeError, match="`column`"):
        io.from_arrow(column)
