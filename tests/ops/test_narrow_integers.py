import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

pytestmark = pytest.mark.promotes
NUMBERS = np.int8([100, 101, 127])
SPREAD, REPEATED = [[0, 0], [0, 1], [0, 2]], [[0], [0], [0]]


def test_sums_and_products_widen():
    @jax.jit
    def sums(numbers):
        ones, zeros = np.ones(3, np.int8), np.zeros(3, np.int32)
        return [
            jsparse.embedding_lookup_sparse(numbers, [[0, 1, 2]], combiner="sum"),
            jsparse.segment_sum(numbers, zeros, 1),
            jsparse.sparse_segment_sum(numbers, [0, 1, 2], zeros, 1),
            jsparse.reduce_sum(SparseTensor(SPREAD, numbers, (1, 3)), 1),
            SparseTensor(SPREAD, numbers, (1, 3)) @ ones,
            jsparse.coalesce(SparseTensor(REPEATED, numbers, (1,))).values[:1],
            jsparse.segment_prod(numbers, zeros, 1),
        ]

    assert np.ravel(sums(NUMBERS)).tolist() == [328] * 6 + [100 * 101 * 127]


def test_unsigned_rows_take_negative_weights():
    table, weights = np.uint8([200, 255]), np.int8([[1, -2]])
    assert jsparse.embedding_lookup_sparse(table, [[0, 1]], weights, "sum").tolist() == [-310]


def test_what_a_kept_dtype_cannot_hold_is_refused():
    repeated = SparseTensor(REPEATED, NUMBERS, (1,))
    with pytest.raises(ValueError, match=r"add up to 328.*int8.*coalesce"):
        jsparse.to_dense(repeated)
    assert jsparse.to_dense(jsparse.coalesce(repeated)).tolist() == [328]
    with pytest.raises(ValueError, match=r"holds 200.*int8"):
        jsparse.scatter_add(NUMBERS, [0], NUMBERS[:1])
    with pytest.raises(ValueError, match=r"`default_value` holds -1.*uint8"):
        jsparse.to_dense(SparseTensor(SPREAD, np.uint8(NUMBERS), (1, 3)), -1)
