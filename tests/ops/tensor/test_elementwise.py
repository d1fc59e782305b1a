import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, assert_coalesced, dense_of, messy_tensor, random_values, stored


def vector(entries, length=3):
    return SparseTensor([[at] for at, _ in entries], [x for _, x in entries], (length,))


@pytest.mark.sweep(2)
def test_two_tensors_match_numpy(draw):
    def run(a, b):
        unions = a - b, jsparse.maximum(a, b), jsparse.minimum(a, b)
        return unions, a * b, jsparse.add(a, b, threshold=0.9)

    a, b = draw(), draw()
    unions, product, large = jax.jit(run)(a, b)
    x, y, in_both, in_either = (
        dense_of(a),
        dense_of(b),
        stored(a) & stored(b),
        stored(a) | stored(b),
    )
    is_small = in_both & (abs(x + y) < 0.9)
    assert_close(unions, (x - y, np.maximum(x, y), np.minimum(x, y)))
    assert_close((product, large), (x * y, np.where(is_small, 0, x + y)))
    for result in unions:
        assert_coalesced(result, in_either)
    assert_coalesced(product, in_both)
    assert_coalesced(large, in_either & ~is_small)


@pytest.mark.sweep(2)
def test_a_tensor_and_an_array_match_numpy(draw, rng):
    def run(a, full, row):
        return (
            [a + full, full - a, -a, 2 * a, a / 4, a * full, row * a, a / row],
            [jsparse.dense_cwise_add(a, row), jsparse.map_values(jnp.exp, a), abs(a)],
            [a.astype(np.int32), a.astype(bool).astype(np.int32)],
        )

    a = draw()
    x, full, row = dense_of(a), random_values(rng, a.shape), random_values(rng, a.shape[-1:])
    expected = (
        [x + full, full - x, -x, 2 * x, x / 4, x * full, row * x, x / row],
        [stored(a) * (x + row), stored(a) * np.exp(x), abs(x)],
        [np.trunc(x), (x != 0) * 1],
    )
    assert_close(jax.jit(run)(a, full, row), expected)


def test_unsorted_input_adds():
    total = vector([(2, 5.0), (0, 1.0)]) + vector([(0, 10.0)])
    assert (total.indices.tolist(), total.values.tolist()) == ([[0], [2]], [11, 5])


def test_duplicates_are_summed_before_a_product_or_a_maximum():
    x = vector([(0, 1.0), (0, 2.0)])
    assert_close((x * x, jsparse.reduce_max(x)), (np.array([9, 0, 0]), 3))


def test_maximum_has_gradients_for_both():
    a, b = vector([(0, 3.0), (1, -2.0)], 2), vector([(0, 1.0)], 2)

    def total(x, y):
        dense = jsparse.to_dense(jsparse.maximum(a.with_values(x), b.with_values(y)))
        return dense.sum(), dense

    results = jax.jit(jax.grad(total, (0, 1), has_aux=True))(a.values, b.values)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(results)) == (([1, 0], [0]), [3, 0])


@pytest.mark.parametrize(
    "double", [lambda x: x + x, lambda x: jsparse.add(x, jsparse.reorder(x), capacity=4)]
)
def test_a_sum_can_be_a_loops_carry(double):
    start = jsparse.with_capacity(vector([(1, 1.0)], 100), 4)
    end = jax.lax.fori_loop(0, 10, lambda _, x: double(x), start)
    assert_close(end, 1024 * dense_of(start))


def test_a_sum_that_does_not_fit_names_the_capacity():
    with pytest.raises(ValueError, match="capacity=2"):
        jsparse.add(vector([(2, 5.0), (0, 1.0)]), vector([(0, 10.0)]), capacity=1)


def test_sum_starts_from_zero_and_numpy_defers():
    a = vector([(2, 5.0), (0, 1.0)])
    assert_close((sum([a, a]), np.ones(3, np.float32) * a), (2 * dense_of(a), dense_of(a)))


def test_map_values_matches_slots_up_and_hides_padding(rng):
    a = messy_tensor(rng, (4, 5))
    a = a.with_values(np.abs(a.values))
    backwards = SparseTensor(a.indices[::-1], a.values[::-1], a.shape)

    def total(scale):
        mapped = jsparse.map_values(lambda x, y: scale * jnp.log(x * y), a, y=backwards)
        return mapped.values.sum()

    assert_close(jax.jit(jax.grad(total))(1.0), 2 * np.log(dense_of(a)[stored(a)]).sum(), 1e-4)


def test_values_off_the_pattern_are_never_read():
    a, dense = vector([(1, 6.0), (-1, 1.0)]), np.array([np.nan, 2, 0], np.float32)
    gradient = jax.jit(jax.grad(lambda x: (a / x).values.sum()))(dense)
    assert gradient.tolist() == [0, -1.5, 0]


def test_narrow_floats_add_in_float32():
    ones = SparseTensor(np.zeros((1024, 1), int), np.ones(1024, jnp.bfloat16), (1,))
    results = jax.jit(lambda x: (x + jnp.zeros(1, x.dtype), abs(x), jsparse.reduce_sum(x)))(ones)
    assert [(x.dtype, dense_of(x).item()) for x in results] == [(jnp.bfloat16, 1024)] * 3


def test_a_prepared_matrix_stays_prepared(rng):
    def run(a):
        a = jsparse.prepare(a)
        return [-a, 2 * a, abs(a), a.T, a.astype(np.float16), jsparse.softmax(a)]

    assert all(x.is_prepared for x in jax.eval_shape(run, messy_tensor(rng, (4, 5))))


@pytest.mark.parametrize(
    ("op", "other", "error", "message"),
    [
        (operator.add, 1.0, ValueError, "must be equal"),
        (operator.sub, vector([(0, 1.0)], 1), ValueError, "must be equal"),
        (operator.mul, np.ones((2, 3)), ValueError, "does not broadcast"),
        (operator.truediv, vector([(0, 1.0)]), TypeError, "must be a dense array"),
        (jsparse.maximum, vector([(0, 1j)]), TypeError, "no order"),
        (lambda a, b: jsparse.map_values(jnp.add, a, b), vector([(1, 1.0)]), ValueError, "differ"),
    ],
)
def test_bad_operands(op, other, error, message):
    with pytest.raises(error, match=message):
        op(vector([(0, 1.0)]), other)


@pytest.mark.parametrize(
    "densify",
    [
        np.asarray,
        jnp.asarray,
        jnp.array,
        jnp.sum,
        jnp.mean,
        jnp.exp,
        jnp.ravel,
        jnp.linalg.norm,
        jax.nn.relu,
        lambda a: jnp.add(a, 1),
        lambda a: jnp.dot(a, jnp.ones(3)),
        lambda a: jnp.matmul(jnp.ones(3), a),
        lambda a: jnp.einsum("i->", a),
        lambda a: jnp.where(True, a, 0),
        lambda a: jnp.concatenate([a, a]),
    ],
)
def test_nothing_densifies_in_silence(densify):
    with pytest.raises(TypeError, match="to_dense"):
        densify(vector([(0, 1.0)]))
