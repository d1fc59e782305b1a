import gzip

import pytest
from sklearn.datasets import load_svmlight_file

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
        (CLEAN.replace(b"2:4", b"2:4 1:1"), {}, "line 3 .*sorted"),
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


def test_scikit_learn_reads_what_is_written(rng, tmp_path):
    tensor = messy_tensor(rng, (3, 4))
    io.write_svmlight(tmp_path / "a.gz", tensor, [1, 0, 2.5])
    features, labels = load_svmlight_file(str(tmp_path / "a.gz"), n_features=4, zero_based=False)
    assert_close((features.toarray(), labels.tolist()), (tensor, [1, 0, 2.5]))
    with pytest.raises(ValueError, match="each of the 3 rows"):
        io.write_svmlight(tmp_path / "a.gz", tensor, [1])
