import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from jsparse import io

ROWS = [[7, 2], None, [], [None, 5]]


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


def test_64_bit_ids_are_hashed_or_refused():
    assert io.from_arrow([[2**40], None], num_buckets=1000).values.tolist() == [378]
    with pytest.raises(ValueError, match="1099511627776, which does not fit"):
        io.from_arrow([[2**40], None])


def test_64_bit_ids_are_kept_in_64_bit_mode(x64):
    assert io.from_arrow([2**60 + 1, None]).values.tolist() == [2**60 + 1]


@pytest.mark.parametrize("column", [[{"a": 1}], pa.table({"a": [1]}), "text", {"a": [1]}])
def test_other_things_are_refused(column):
    with pytest.raises(TypeError, match="`column`"):
        io.from_arrow(column)
