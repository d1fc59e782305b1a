import math

import jax
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, dense_of, entries_of, messy_tensor, stored


@pytest.mark.sweep(2)
def test_shape_ops_match_numpy(draw):
    a, b = draw(), draw()
    larger = tuple(length + 9 for length in a.shape)

    def run(a, b):
        return [
            jsparse.concat(-1, [a, b, a]),
            jsparse.concat(0, [a, jsparse.reset_shape(b, larger)], expand_nonconcat_dims=True),
            jsparse.stack([a, b], axis=1),
            jsparse.squeeze(jsparse.expand_dims(a)),
            jsparse.reshape(a, [-1]),
            jsparse.reshape(a, (1, *a.shape[::-1])),
            a.T,
        ]

    x, y = dense_of(a), dense_of(b)
    expected = [
        np.concatenate([x, y, x], -1),
        np.concatenate([np.pad(x, [(0, 0)] + [(0, 9)] * (x.ndim - 1)), np.pad(y, (0, 9))]),
        np.stack([x, y], axis=1),
        x.squeeze(),
        x.ravel(),
        x.reshape(1, *x.shape[::-1]),
        x.T,
    ]
    assert_close(jax.jit(run)(a, b), expected)


def test_reshape_survives_index_overflow():
    a = SparseTensor([[69999, 69998]], [1.0], (70000, 70000))
    assert jsparse.reshape(a, (35000, 140000)).indices.tolist() == [[34999, 139998]]


@pytest.mark.parametrize(
    ("old", "new", "is_64_bit"),
    [
        ((2**31 - 1, 2**31 - 2, 3**19), (3**19, 2**31 - 1, 2, 2**30 - 1), False),
        ((7**22, 3**39), (3**39, 7**22), True),
    ],
)
def test_reshape_of_more_than_2_to_the_63_elements(rng, old, new, is_64_bit):
    def positions(tensor):
        strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
        return [sum(map(int.__mul__, at, strides)) for at, _ in entries_of(tensor)]

    indices = np.vstack([rng.integers(0, old, (500, len(old))), np.subtract(old, 1)])
    with jax.enable_x64(is_64_bit):
        a = SparseTensor(indices, np.ones(501, np.float32), old)
        assert positions(jsparse.reshape(a, new)) == positions(a)


def test_rank_zero_keeps_no_padding():
    a = SparseTensor([[0], [-1]], [2.0, np.nan], (1,))
    assert_close([jsparse.squeeze(a), jsparse.reshape(a, [])], [2, 2])


def test_the_smallest_shape_ignores_padding(rng):
    a = messy_tensor(rng, (40, 50))
    assert jsparse.reset_shape(a).shape == tuple(np.argwhere(stored(a)).max(axis=0) + 1)
    with pytest.raises(ValueError, match="Pass new_shape"):
        jax.jit(jsparse.reset_shape)(a)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: jsparse.reshape(a, [-1, -1]), "At most one"),
        (lambda a: jsparse.reshape(a, [4, -1]), "one way"),
        (lambda a: jsparse.reshape(a, [-2, -3]), "one way"),
        (lambda a: jsparse.concat(0, [a, a.T]), "only on axis 0"),
        (lambda a: jsparse.stack([a, a.T]), "must be equal"),
        (lambda a: jsparse.squeeze(a, 0), "length one"),
        (lambda a: jsparse.reset_shape(a, [1, 9]), "no shorter axis"),
        (lambda a: jsparse.concat(0, [jsparse.reset_shape(a, [2**30, 3])] * 3), "64-bit mode"),
    ],
)
def test_bad_shapes(call, message):
    with pytest.raises(ValueError, match=message):
        call(jsparse.eye(2, 3))


def test_eye():
    assert_close([jsparse.eye(2, 3), jsparse.eye(0)], [np.eye(2, 3), np.eye(0)])


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("shape", "count"), [((3, 4), 12), ((20, 50), 200)])
def test_random_entries_are_distinct_and_uniform(shape, count):
    keys = jax.random.split(jax.random.key(0), 200)
    batch = jax.device_get(jax.vmap(lambda key: jsparse.random(key, shape, count))(keys))
    positions = np.ravel_multi_index(tuple(batch.indices.T), shape).T
    assert (np.diff(positions) > 0).all()
    hits = np.bincount(positions.ravel(), minlength=math.prod(shape))
    assert abs(hits - hits.mean()).max() < 5 * math.sqrt(hits.mean())
    assert abs(batch.values.std() - 1) < 0.1
