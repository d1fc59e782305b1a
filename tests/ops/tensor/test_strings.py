import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor, sets

from helpers import entries_of

WORDS = [["b", "", "é"], ["", "", ""], ["a\0", "b", ""]]


@pytest.fixture
def text():
    return SparseTensor(
        [[2, 1], [0, 2], [-1, 0], [2, 0], [0, 0]], ["b", "é", "x", "a\0", "b"], (3, 3)
    )


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [
        (lambda a: jsparse.with_capacity(jsparse.reorder(a.T), 6), np.transpose),
        (lambda a: jsparse.stack([a, a.T]), lambda x: np.stack([x, x.T])),
        (lambda a: jsparse.squeeze(jsparse.reshape(a, [1, -1])), np.ravel),
        (lambda a: jsparse.split(sp_input=a, num_split=2, axis=1)[0], lambda x: x[:, :2]),
        (lambda a: a[[2, 2], ::-1], lambda x: x[[2, 2], ::-1]),
        (lambda a: jsparse.retain(a, a.values != "b"), lambda x: np.where(x == "b", "", x)),
        (lambda a: jsparse.map_values(lambda x: x + x, a), lambda x: x + x),
        (lambda a: jsparse.from_dense(jsparse.to_dense(a)), lambda x: x),
    ],
)
def test_strings_move_like_numbers(text, ours, numpys):
    assert jsparse.to_dense(ours(text)).tolist() == numpys(np.array(WORDS, object)).tolist()


def test_single_strings(text):
    assert (text[0, 2], text[1, 1]) == ("é", "")
    assert ((1, 0), "none") in entries_of(jsparse.fill_empty_rows(text, "none")[0])
    assert entries_of(jsparse.drop_zeros(SparseTensor([[0], [1]], [b"", b"a"], (2,)))) == [
        ((1,), b"a")
    ]


def test_sets_of_strings_are_in_the_order_of_their_bytes(text):
    union = sets.union(text, [["z"], ["z"], ["b"]])
    assert jsparse.to_dense(union).tolist() == [["b", "z", "é"], ["z", "", ""], ["a\0", "b", ""]]
    assert sets.size(text).tolist() == [2, 0, 2]
    assert jsparse.setdiff1d(["b", "a", "b"], ["a"])[0].tolist() == ["b", "b"]


def test_cross_puts_sparse_inputs_first(text):
    crossed = jsparse.cross([[[1], [2], [-3]], text], separator=b"+")
    assert crossed.values.tolist() == [b"b+1", "é+1".encode(), b"a\0+-3", b"b+-3"]


@pytest.mark.parametrize(
    "call",
    [
        jax.jit(jsparse.reorder),
        lambda a: jax.jit(lambda: jsparse.reorder(a).indices)(),
        jsparse.reduce_sum,
        lambda a: a + a,
    ],
)
def test_jax_refuses_strings_and_points_to_hashing(text, call):
    with pytest.raises(TypeError, match="hash_bucket"):
        call(text)
