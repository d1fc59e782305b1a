import gzip

import numpy as np
import pytest

from jsparse import graph, io

from helpers import entries_of


def read(tmp_path, content, **options):
    (tmp_path / "edges").write_bytes(content)
    return io.read_edge_list(tmp_path / "edges", on_host=True, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"# Nodes: 4\n3\t0\n\n0 1\n0 1\n", {}),
        (gzip.compress(b"\xef\xbb\xbf% asym\r\n  3  0 \r\n0 1 # again:\r\n0 1\r\n"), {}),
        (b'from,to\n"3","0"\n,\n0, 1\n0,1\n', {"delimiter": ",", "skip_lines": 1}),
        (b"3 0 1217567877\n0 1 {}\n0 1\n", {"weighted": False}),
    ],
)
def test_the_direction_is_that_of_an_edge_index(tmp_path, content, options):
    a, expected = read(tmp_path, content, **options), graph.from_edge_index([[3, 0, 0], [0, 1, 1]])
    assert entries_of(a) == entries_of(expected) and a.shape == (4, 4)
    assert (a.indices.dtype, a.dtype) == (np.int32, np.float32)


def test_weights_and_sizes(tmp_path):
    a = read(tmp_path, b"0 1 -2.5 1217567877\n", weighted=True, num_nodes=5)
    assert entries_of(a) == [((1, 0), -2.5)] and a.shape == (5, 5)
    assert read(tmp_path, b"# Nothing\n", num_nodes=2).capacity == 0


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"0 1\n1 2 5\n", {}, "line 2.*weighted=True or False"),
        (b"0 1\n", {"weighted": True}, "line 1.*'source target weight'"),
        (b"0 1 0,5\n", {"weighted": True}, "line 1"),
        (b"0,1\n", {}, "line 1.*delimiter="),
        (b"from to\n0 1\n", {}, "line 1.*skip_lines="),
        (b"0 1\n0 -1\n1 2\n", {}, "line 2.*whole numbers from 0"),
        (b"0 1.5\n", {}, "line 1"),
        (b"0 4294967296\n", {}, "does not fit in int32"),
        (b"0 18446744073709551615\n", {}, "below 2"),
        (b"0 2\n", {"num_nodes": 2}, "the node 2"),
        (b"", {}, "no edges"),
    ],
)
def test_refusals_name_the_file(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=f"edges.*{message}"):
        read(tmp_path, content, **options)
