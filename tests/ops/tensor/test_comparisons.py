import operator

import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

from helpers import dense_of, messy_tensor

pytestmark = pytest.mark.promotes
RELATIONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


def test_comparisons_match_numpy(rng):
    a, b = (messy_tensor(rng, (4, 5), dtype=np.int32) for _ in range(2))

    def compare(a, b, dense):
        scalars = [next(x for x in (0, 1, -1) if not relation(0, x)) for relation in RELATIONS]
        pairs = zip(RELATIONS, scalars, strict=True)
        return [[relation(a, b), relation(a, x), relation(dense, a)] for relation, x in pairs]

    x, y = dense_of(a), dense_of(b)
    for ours, theirs in zip(jax.jit(compare)(a, b, y), compare(x, y, y), strict=True):
        assert [isinstance(result, SparseTensor) for result in ours] == [True, True, False]
        np.testing.assert_array_equal(list(map(dense_of, ours)), theirs, strict=True)


def test_duplicates_add_before_they_are_compared():
    a = SparseTensor([[0], [2], [0], [2]], np.int8([100, 3, 100, -3]), (3,))
    assert (a != 0).indices.tolist() == [[0]]
    assert jsparse.retain(a, a > 127).values.tolist() == [100, 100]


def test_signed_and_unsigned_integers_compare_by_value():
    signed = SparseTensor([[0], [1]], np.int32([-1, 5]), (2,))
    unsigned = signed.with_values(np.uint32([2**32 - 1, 5]))
    assert dense_of(signed < unsigned).tolist() == [True, False]
    assert (signed == np.uint32([2**32 - 1, 5])).tolist() == [False, True]


def test_what_would_pass_for_true_or_fill_memory_is_refused():
    a = SparseTensor([[0]], [2.0], (2**30,))
    with pytest.raises(ValueError, match="ambiguous"):
        bool(a.with_values([True]))
    for left, right in [(a, a), (jsparse.eye(2), 0)]:
        with pytest.raises(ValueError, match=r"would be dense\. Use the opposite comparison"):
            operator.eq(left, right)
    with pytest.raises(Exception, match="Zeros satisfy the comparison with the traced scalar -1"):
        jax.block_until_ready(jax.jit(operator.gt)(a, -1.0))
    with pytest.raises(TypeError, match="IndexedSlices cannot be compared"):
        operator.ne(jsparse.IndexedSlices([0.0], [0], (2,)), 0)
    assert a and {a: 1}[a] == 1 and a not in (None, "text")
