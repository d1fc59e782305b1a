import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import jsparse
from jsparse import io

IDS = [20000001, None, 20000003]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(IDS),
        pd.Series(IDS, dtype="Int64"),
        pd.Series(IDS, dtype="category"),
        pa.array(IDS),
    ],
)
def test_ids_with_gaps_stay_exact(column):
    assert io.from_arrow(column).values.tolist() == IDS[::2]
    assert io.batches(column, 3)[0].data.tolist() == [IDS[0], -1, IDS[2]]
    assert io.hash_bucket(column, 1000).tolist() == io.hash_bucket(IDS, 1000).tolist()


def test_ids_in_lists_with_gaps_stay_exact():
    rows = pa.array([IDS]).to_pandas()
    assert io.from_arrow(rows).values.tolist() == IDS[::2]
    assert io.collate([IDS]).data.values.tolist() == IDS[::2]
    assert io.collate(rows, ragged=True).data.values[:3].tolist() == [IDS[0], -1, IDS[2]]
    tensors = [jsparse.SparseTensor([], [], (1,)), jsparse.SparseTensor([[0]], IDS[:1], (1,))]
    assert io.collate(tensors).data.values.tolist() == IDS[:1]


def test_measurements_stay_floats():
    assert io.from_arrow([1.0, None, 2.0]).dtype == np.float32
    assert io.from_arrow([20000001.5, None]).dtype == io.from_arrow([1e12 + 1]).dtype == np.float32
    np.testing.assert_array_equal(io.batches(pa.array([3, None]), 2)[0].data, [3, np.nan])


@pytest.mark.parametrize(
    "counts", [[[20000001, np.nan]], [20000001, -3, np.nan], [2**40 + 1, np.nan]]
)
def test_floats_that_may_be_counts_stay_floats_with_a_warning(counts):
    with pytest.warns(UserWarning, match="float32 rounds. Pass ids as integers"):
        (batch,) = io.batches(np.array(counts), len(counts))
    np.testing.assert_array_equal(batch.data, np.float32(counts), strict=True)


def test_a_record_rounds_no_id_in_silence(x64):
    with pytest.warns(UserWarning, match=r"example\['ids'\]` holds NaN .* 20000003"):
        io.serialize_example({"ids": pd.Series(IDS)})
    with pytest.raises(ValueError, match="default_value 9223372036854775808"):
        io.parse_example([b""], {"id": io.FixedLenFeature([], int, 2**63)})


def test_whole_numbers_that_fit_nothing_are_refused():
    column = pd.Series([2**40 + 1, None])
    with pytest.raises(ValueError, match=r"1099511627777.*hash_bucket.*float32.*64-bit mode"):
        io.from_arrow(column)
    assert io.from_arrow(column, num_buckets=1000).values == io.hash_bucket(2**40 + 1, 1000)
    assert io.from_arrow(column.astype(np.float32)).values.tolist() == [2**40]
    with pytest.raises(ValueError, match="-1 cannot stand for those"):
        io.batches(pa.array([*IDS, -7]), 4)


def test_64_bit_ids_with_gaps(x64):
    for column in (pa.array([2**60 + 1, None]), pd.Series([2**60 + 1, None], dtype="Int64")):
        assert io.batches(column, 2)[0].data.tolist() == [2**60 + 1, -1]


def _matrix_market(value, path):
    path.write_text(f"%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 {value}\n")
    return io.read_matrix_market(path)


def _svmlight(value, path):
    path.write_text(f"1 1:{value}\n")
    return io.read_svmlight(path)[0]


def _npz(value, path):
    scipy.sparse.save_npz(path, scipy.sparse.csr_array([[value]]))
    return io.read_npz(path)


def _wide(value):
    return jsparse.SparseTensor._unchecked(np.int32([[0]]), np.float64([value]), (1,))


def _archive(value, path):
    io.save(path, _wide(value))
    return io.load(path)


READERS = [
    _matrix_market,
    _svmlight,
    _npz,
    _archive,
    lambda value, _: io.from_arrow([[value]]),
    lambda value, _: io.collate([[value]]).data,
    lambda value, _: io.deserialize_many_sparse([io.serialize_sparse(_wide(value))], np.float64),
]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.filterwarnings("error")
def test_a_float_out_of_range_is_pointed_out(read, tmp_path):
    for value in (1e-60, -1e-40, 1e300):
        with pytest.warns(UserWarning, match="out of the range of float32.*jax_enable_x64"):
            read(value, tmp_path / "a.npz")
        with jax.enable_x64():
            assert read(value, tmp_path / "a.npz").values.tolist() == [value]
    assert read(np.inf, tmp_path / "a.npz").values.tolist() == [np.inf]


def test_a_float_that_a_record_cannot_hold_is_pointed_out():
    with pytest.warns(UserWarning, match=r"example\['x'\]` holds 1e-60"):
        io.serialize_example({"x": [0.0, 1e-60]})
