import gzip

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import jsparse
from jsparse import io

from helpers import assert_close, dense_of, messy_tensor

CLEAN = b"+1 1:0.5 3:2\n-1\n2 2:4\n"


def read(tmp_path, content, **options):
    (tmp_path / "a.svm").write_bytes(content)
    features, labels = io.read_svmlight(tmp_path / "a.svm", **options)
    return dense_of(features).tolist(), labels.tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n") + b"\r\n \r\n",
        CLEAN.replace(b"\n", b"\r"),
        b"# caf\xe9\n" + CLEAN.replace(b"\n", b" # note\n").replace(b" ", b"\t"),
        b"+1 qid:1 0:0.5 2:2\n-1 qid:1\n2 qid:2 1:4\n",
        gzip.compress(CLEAN, mtime=0),
        b"+1 qid:1 3:2 1:0.5\n-1\n2 2:4\n",
        b"# labels are zero-based\n" + CLEAN,
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    assert read(tmp_path, content) == ([[0.5, 0, 2], [0, 0, 0], [0, 4, 0]], [1, -1, 2])


def test_the_base_and_the_width_can_be_given(tmp_path):
    assert read(tmp_path, b"1 1:5\n", zero_based=True, num_features=3)[0] == [[0, 5, 0]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace(b"2:4", b"2:4,5"), {}, "line 3 "),
        (CLEAN.replace(b"2:4", b"2"), {}, "line 3 "),
        (CLEAN.replace(b"2:4", b"2:4 2:1"), {}, "line 3 .*distinct"),
        (b"# Column indices are one-based\n1 0:1\n", {}, "line 2 .*zero_based=True"),
        (b"1,5 1:1\n", {"multilabel": False}, "line 1 .*2 labels"),
        (b"1 1:1\n 2:1\n", {}, "example 2 .*multilabel=True"),
        (b"3000000001 1:1\n", {}, "3000000001.*64-bit mode"),
        (b"%d 1:1\n" % 2**64, {}, "64 bits"),
        (CLEAN.replace(b"2:4", b"4294967297:4"), {}, r"line 3 .*2\^31"),
        (CLEAN.replace(b"2:4", b"0:4"), {"zero_based": False}, "line 3 "),
        (CLEAN, {"num_features": 2}, "3 features"),
        (gzip.compress(CLEAN, mtime=0)[:-9], {}, "ended before"),
        (b"", {}, "no examples"),
    ],
)
def test_the_message_names_the_cause(content, options, message, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.svm.*{message}"):
        read(tmp_path, content, **options)


def test_a_comment_says_where_indices_start(tmp_path):
    path, matrix = tmp_path / "a.svm", [[0, 5, 0, 6]]
    for zero_based in (True, False):
        dump_svmlight_file(matrix, [1], str(path), zero_based=zero_based, comment="a note")
        assert dense_of(io.read_svmlight(path)[0]).tolist() == matrix
        io.write_svmlight(path, io.read_svmlight(path)[0], [1], zero_based=zero_based)
        assert dense_of(io.read_svmlight(path)[0]).tolist() == matrix
    for comment in (b"zero-based", b"Labels are one-based, and this file has 0-based feature ids"):
        assert read(tmp_path, b"# %s\n1 1:5\n" % comment)[0] == [[0, 5]]
    assert read(tmp_path, b"# Indices are not zero-based\n1 1:5\n")[0] == [[5]]
    assert read(tmp_path, b"# zero-based\n1 1:5\n", zero_based=False)[0] == [[5]]


def test_indices_are_sorted_as_numbers(tmp_path):
    assert read(tmp_path, b"4 10:1 0:2 9:3\n")[0] == [[2, *[0] * 8, 3, 1]]


def test_several_labels_a_row_are_bags(tmp_path):
    path, matrix = tmp_path / "a.svm", [[1, 0], [0, 2], [3, 4]]
    dump_svmlight_file(matrix, [[1, 0, 1], [0, 0, 0], [0, 1, 0]], str(path), multilabel=True)
    features, labels = io.read_svmlight(path)
    assert dense_of(features).tolist() == matrix and labels.dtype == np.int32
    assert [bag.values.tolist() for bag in io.unbatch(labels)] == [[0, 2], [], [1]]
    path.write_bytes(b"7 1:1\n 1:1\n")
    assert dense_of(io.read_svmlight(path, multilabel=True)[1]).tolist() == [[7], [0]]


def test_no_whole_label_is_rounded(tmp_path):
    for label in (b"16777217", b"16777217.0"):
        assert read(tmp_path, label + b" 1:1\n-1\n")[1] == [16777217, -1]
    assert read(tmp_path, b"1e10 1:1\n0.5\n")[1] == [1e10, 0.5]


def test_64_bit_labels_make_a_round_trip(tmp_path, x64):
    io.write_svmlight(tmp_path / "a", jsparse.SparseTensor([[0, 0]], [1.0], (1, 1)), [2**60 + 1])
    assert io.read_svmlight(tmp_path / "a")[1].tolist() == [2**60 + 1]


def test_scikit_learn_reads_what_is_written(rng, tmp_path):
    tensor = messy_tensor(rng, (3, 4))
    io.write_svmlight(tmp_path / "a.gz", tensor, [1, 0, 2.5])
    features, labels = load_svmlight_file(str(tmp_path / "a.gz"), n_features=4, zero_based=False)
    assert_close((features.toarray(), labels.tolist()), (tensor, [1, 0, 2.5]))
    with pytest.raises(ValueError, match="each of the 3 rows"):
        io.write_svmlight(tmp_path / "a.gz", tensor, [1])
