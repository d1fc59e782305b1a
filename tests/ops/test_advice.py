"""What an error advises gives the right result."""

import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

from helpers import assert_close

TABLE, PADDED = np.float32([1, 2, 4]), np.int32([[0, 1, -1]])


def test_padded_ids_keep_id_zero():
    assert jsparse.embedding_lookup_sparse(TABLE, PADDED, combiner="sum").tolist() == [3]
    with pytest.raises(TypeError, match=r"For ids, use SparseTensor\.from_padded"):
        jsparse.to_indicator(PADDED, 3)
    bags = SparseTensor.from_padded(PADDED)
    assert jsparse.to_indicator(bags, 3).tolist() == [[True, True, False]]


def test_absent_ids_do_not_become_id_zero():
    bags = SparseTensor([[0, 0], [0, 1]], [0, 1], (1, 3))
    with pytest.raises(TypeError, match=r"to_dense\(ids, default_value=-1\)"):
        jsparse.embedding_lookup(TABLE, bags)
    ids = jsparse.to_dense(bags, default_value=-1)
    assert jsparse.embedding_lookup(TABLE, ids).tolist() == [[1, 2, 0]]


def test_a_tensor_is_repeated_by_gather():
    row, eye = SparseTensor([[0, 1]], [5.0], (1, 2)), jsparse.eye(2)
    with pytest.raises(ValueError, match=r"jsparse\.gather with ids of zero"):
        row + eye
    assert_close(jsparse.gather(row, [0, 0]) + eye, np.array([[1, 5], [0, 6]]))


def test_one_triangle_is_mirrored_without_doubling_the_diagonal():
    t, b = SparseTensor([[0, 0], [1, 0], [1, 1]], [4.0, 2.0, 3.0], (2, 2)), TABLE[:2]
    with pytest.raises(ValueError, match=r"t \+ t\.T - diags\(diagonal\(t\)\)"):
        jsparse.solve(t, b, positive_definite=True)
    whole = t + t.T - jsparse.diags(jsparse.diagonal(t))
    assert_close(whole, np.array([[4, 2], [2, 3]]))
