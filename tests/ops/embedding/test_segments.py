import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.test_util import check_grads

import jsparse

from helpers import assert_close, random_values

LIMITS = np.finfo(np.float32)
IDS = np.array([3, 0, -1, 3, 5, 0, 3, -9, 2], np.int32)
# Each op's meaning on one segment's rows, and its value for an empty segment.
REDUCTIONS = {
    "sum": (np.sum, 0),
    "mean": (np.mean, 0),
    "sqrt_n": (lambda rows, axis: rows.sum(axis) / np.sqrt(len(rows)), 0),
    "max": (np.max, LIMITS.min),
    "min": (np.min, LIMITS.max),
    "prod": (np.prod, 1),
    "logsumexp": (scipy.special.logsumexp, -np.inf),
}


def by_definition(name, data, ids, count):
    reduce, empty = REDUCTIONS[name]
    segments = [data[ids == i] for i in range(count)]
    return np.stack([reduce(x, 0) if len(x) else np.full(x.shape[1:], empty) for x in segments])


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("row_shape", [(), (2, 3)])
def test_reductions(name, row_shape, implementation, rng):
    data = random_values(rng, (len(IDS), *row_shape))
    data[IDS < 0] = np.nan
    assert_close(
        getattr(jsparse, f"segment_{name}")(data, IDS, 7), by_definition(name, data, IDS, 7)
    )


def test_softmax(implementation, rng):
    data, expected = 100 * random_values(rng, (len(IDS), 6)), np.zeros((len(IDS), 6))
    data[IDS < 0] = np.nan
    for segment in set(IDS[IDS >= 0]):
        expected[segment == IDS] = scipy.special.softmax(data[segment == IDS], axis=0)
    assert_close(jsparse.segment_softmax(data, IDS), expected)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", [*REDUCTIONS, "softmax"])
def test_gradients_with_an_empty_segment_and_padding(name, x64, rng):
    op = getattr(jsparse, f"segment_{name}")
    reduce = jax.jit(lambda data: op(data, IDS, 6)[np.array([0, 2, 3, 5])])
    data = random_values(rng, (len(IDS), 5), np.float64)
    data[0, 0] = 0  # A product's derivatives must not divide by it.
    check_grads(reduce, (data,), 2, ("fwd", "rev"))
    data[IDS < 0] = np.nan
    gradient = jax.jit(jax.grad(lambda data: (reduce(data) ** 2).sum()))(data)
    assert np.isfinite(gradient).all() and not gradient[IDS < 0].any()


@pytest.mark.parametrize("name", ["sum", "mean", "sqrt_n"])
def test_sparse_segments(name, implementation, rng):
    data, rows = random_values(rng, (4, 6)), np.array([1, 1, 0, 3, 2, -1, 3, 0, 2], np.int32)
    expected = by_definition(name, data[rows], np.where(rows < 0, -1, IDS), 8)
    op = functools.partial(getattr(jsparse, f"sparse_segment_{name}"), num_segments=8)
    assert_close(jax.jit(op)(data, rows, IDS), expected)


def test_ids_of_higher_rank_and_integer_data():
    data = np.arange(12).reshape(2, 3, 2)
    assert jsparse.segment_sum(data, [[1, 0, 1], [-1, 0, 1]]).tolist() == [[10, 12], [14, 17]]


def test_hot_ids(implementation):
    assert jsparse.segment_sum(jnp.ones(65536), jnp.arange(65536) % 2).tolist() == [32768, 32768]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
@pytest.mark.parametrize("width", [1, 8])
def test_narrow_floats_are_summed_in_float32(dtype, width, implementation):
    ones, ids = jnp.ones((4096, width), dtype), np.zeros(4096, np.int32)
    total = jsparse.segment_sum(ones, ids)
    assert total.dtype == dtype and total[0, 0] == 4096
    assert jsparse.segment_mean(ones, ids)[0, 0] == 1


def test_mean_of_an_empty_segment():
    def mean(x):
        return jsparse.segment_mean(x, [0, 0, 2])

    x = jnp.array([2.0, 4.0, 6.0])
    assert [y.tolist() for y in jax.jvp(mean, (x,), (jnp.ones(3),))] == [[3, 0, 6], [1, 0, 1]]
    assert np.isfinite(jax.jit(jax.hessian(lambda x: (mean(x) ** 2).sum()))(x)).all()


def test_logsumexp_of_nothing():
    x = jnp.array([-np.inf, 0.0, 0.0])
    assert_close(jsparse.segment_logsumexp(x, [0, 2, 2]), np.array([-np.inf, -np.inf, np.log(2)]))
    assert jax.grad(lambda x: jsparse.segment_logsumexp(x, [0, 2, 2])[2])(x).tolist() == [
        0,
        0.5,
        0.5,
    ]


@pytest.mark.parametrize(("op", "sign"), [(jsparse.segment_max, 1), (jsparse.segment_min, -1)])
def test_ties_share_the_gradient(op, sign):
    gradient = jax.grad(lambda x: op(x, [0, 0, 0, 0, 0])[0])(sign * jnp.array([2.0, 1, 2, 2, 2]))
    assert gradient.tolist() == [0.25, 0, 0.25, 0.25, 0.25]


def test_bad_segment_ids():
    with pytest.raises(IndexError, match="holds 4, but num_segments is 3"):
        jsparse.segment_sum([1.0, 2.0], [0, 4], 3)
    total = jax.jit(jsparse.segment_sum, static_argnums=2)
    assert total(jnp.array([1.0, 2.0]), jnp.array([0, 4]), 3).tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match="Pass num_segments"):
        total(jnp.ones(2), jnp.array([0, 4]), None)
    with pytest.raises(ValueError, match="one id for each row"):
        jsparse.segment_sum([1.0, 2.0], [0], 3)


@pytest.mark.parametrize("name", ["max", "min", "logsumexp"])
def test_only_empty_segments_take_the_fill_value(name):
    def filled(data):
        return getattr(jsparse, f"segment_{name}")(data, [0, 2, -1], 3, fill_value=7)

    result, slopes = jax.jit(lambda x: jax.jvp(filled, (x,), (jnp.ones(3),)))(
        np.float32([LIMITS.min, 2, 9])
    )
    assert result.tolist() == [LIMITS.min, 7, 2] and slopes.tolist() == [1, 0, 1]
