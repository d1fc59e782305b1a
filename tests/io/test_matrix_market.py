import bz2
import gzip
import lzma
import warnings

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import jsparse
from jsparse import io

from helpers import assert_close, dense_of, messy_tensor

CLEAN = b"%%MatrixMarket matrix coordinate real general\n2 3 2\n1 3 1.5e1\n2 1 -2\n"


def read(tmp_path, content):
    (tmp_path / "a.mtx").write_bytes(content)
    return io.read_matrix_market(tmp_path / "a.mtx")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.upper(),
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        b"\n" + CLEAN.replace(b"\n", b" \n% caf\xe9\n\n").replace(b" ", b" \t"),
        CLEAN.replace(b"1.5e1", b"+15. % note"),
        gzip.compress(CLEAN, mtime=0),
        bz2.compress(CLEAN),
        lzma.compress(CLEAN),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert dense_of(read(tmp_path, content)).tolist() == [[0, 0, 15], [-2, 0, 0]]


def test_a_missing_line_end_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="line 4 has no line end") as caught:
        assert read(tmp_path, CLEAN[:-1] + b" ").capacity == 2
    assert caught[0].filename == __file__


@pytest.mark.parametrize("form", [scipy.sparse.coo_array, np.array])
@pytest.mark.parametrize(
    ("field", "symmetry", "matrix"),
    [
        ("real", "symmetric", [[1.5, 2, 3], [2, 0, 4], [3, 4, 5]]),
        ("integer", "skew-symmetric", [[0, 2, 3], [-2, 0, 4], [-3, -4, 0]]),
        ("complex", "hermitian", [[1, 2 + 1j], [2 - 1j, 0]]),
        ("pattern", "general", [[0.0, 1], [1, 1]]),
        ("real", "general", np.zeros((2, 2))),
        ("integer", "general", [[1, 0, 16777217], [4, 5, 0]]),
    ],
)
def test_what_scipy_writes(field, symmetry, matrix, form, tmp_path):
    field = "real" if (field, form) == ("pattern", np.array) else field
    scipy.io.mmwrite(tmp_path / "a.mtx", form(matrix), "", field, None, symmetry)
    tensor = io.read_matrix_market(tmp_path / "a.mtx")
    assert tensor.dtype.kind == np.asarray(matrix).dtype.kind
    np.testing.assert_array_equal(dense_of(tensor), matrix)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint32", "complex64"])
def test_scipy_reads_what_is_written(dtype, rng, tmp_path):
    tensor = messy_tensor(rng, (30, 30), entries=3, dtype=np.dtype(dtype))
    io.write_matrix_market(tmp_path / "a.mtx.gz", tensor)
    assert_close(scipy.io.mmread(tmp_path / "a.mtx.gz", spmatrix=False).toarray(), tensor, 1e-7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(b"1.5e1", b"1,5"), "line 3 .*1,5.*row column value"),
        (CLEAN.replace(b"1.5e1", b"1.5D1"), "line 3 "),
        (CLEAN.replace(b"1 3 1.5e1", b"1 3.5"), "line 3 "),
        (CLEAN.replace(b"real", b"integer"), "line 3 "),
        (CLEAN.replace(b"2 1 -2\n", b""), "cut short after 1 of its 2"),
        (CLEAN + b"1 1 1\n", "line 5 .*only 2 entries"),
        (CLEAN.replace(b"2 1 -2", b"0 1 -2"), "entry 2 .*count from 1"),
        (CLEAN.replace(b"2 3 2", b"2 3 2000000000"), "cut short after 2"),
        (CLEAN.replace(b"2 3 2", b"2 3 3000000000"), "line 2 .*limits"),
        (CLEAN.replace(b"general\n2", b"symmetric\n3"), "different triangles"),
        (CLEAN.replace(b"general", b"symmetric"), "square"),
        (CLEAN.replace(b"coordinate", b"array"), "line 2 .*rows and columns"),
        (b"%%MatrixMarket matrix array real general\n40000 40000\n1\n", "cut short after 1"),
        (b"%%MatrixMarket matrix array unsigned-integer skew-symmetric\n2 2\n1\n", "negative"),
        (CLEAN.decode().encode("utf-16"), "line 1 .*not UTF-8"),
        (gzip.compress(CLEAN, mtime=0)[:-9], "ended before"),
        (b"", "must start with"),
    ],
)
def test_the_message_names_the_cause(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.mtx.*{message}"):
        read(tmp_path, content)


def test_damage_raises_or_reads_as_the_text_now_says(damage, tmp_path):
    warnings.simplefilter("ignore", UserWarning)
    for content in damage(CLEAN, 600):
        try:
            tensor = read(tmp_path, content)
        except ValueError as error:
            assert "a.mtx" in str(error)
            continue
        lines = content.decode(errors="replace").splitlines()[-2:]
        numbers = np.array([list(map(float, line.split("%")[0].split())) for line in lines if line])
        np.testing.assert_allclose(np.asarray(tensor.values)[-len(numbers) :], numbers[:, 2], 1e-6)


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_every_compression_makes_a_round_trip(suffix, library, tmp_path):
    path, tensor = tmp_path / f"a.mtx.{suffix}", read(tmp_path, CLEAN)
    io.write_matrix_market(path, tensor)
    assert library.decompress(path.read_bytes()).startswith(b"%%MatrixMarket")
    assert dense_of(io.read_matrix_market(path)).tolist() == [[0, 0, 15], [-2, 0, 0]]


def test_only_matrices_of_numbers_are_written(tmp_path):
    with pytest.raises(ValueError, match=r"jsparse\.io\.save"):
        io.write_matrix_market(tmp_path / "a", jsparse.SparseTensor([[0]], [1.0], (2,)))
