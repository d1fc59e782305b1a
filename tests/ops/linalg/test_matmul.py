import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jsparse
from jsparse import SparseTensor

from helpers import assert_close, dense_of, messy_tensor, random_values

SHAPES = [
    ((3, 5), (5, 2)),
    ((3, 5), (5,)),
    ((5,), (5, 2)),
    ((5,), (5,)),
    ((2, 3, 5), (5, 6)),
    ((3, 5), (2, 5, 6)),
    ((2, 3, 5), (2, 5, 6)),
    ((2, 1, 3, 5), (4, 5, 6)),
    ((1, 4, 3, 5), (2, 4, 5, 1)),
    ((0, 5), (5, 2)),
    ((3, 0), (0, 2)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES)
def test_either_side_sparse(left, right, implementation, rng):
    a, b = messy_tensor(rng, left), messy_tensor(rng, right)
    dense_a, dense_b = (dense_of(x).astype(np.float32) for x in (a, b))
    products = jax.jit(lambda a, b, x, y: (a @ y, x @ b))(a, b, dense_a, dense_b)
    assert_close(products, (dense_a @ dense_b,) * 2)


def test_numpy_on_the_left(rng):
    a, x = messy_tensor(rng, (3, 5)), random_values(rng, (2, 3))
    assert_close(x @ a, x @ dense_of(a))


@pytest.mark.parametrize("adjoint_a", [False, True])
@pytest.mark.parametrize("adjoint_b", [False, True])
def test_complex_adjoints(adjoint_a, adjoint_b, rng):
    a = messy_tensor(rng, (5, 3) if adjoint_a else (3, 5), dtype=np.complex64)
    b = messy_tensor(rng, (2, 5) if adjoint_b else (5, 2), dtype=np.complex64)
    x, y = dense_of(a), dense_of(b)
    expected = (x.conj().T if adjoint_a else x) @ (y.conj().T if adjoint_b else y)
    assert_close(jsparse.sparse_dense_matmul(a, y, adjoint_a, adjoint_b), expected)
    assert_close(jsparse.sparse_dense_matmul(x, b, adjoint_a, adjoint_b), expected)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("form", ["plain", "prepared"])
@pytest.mark.parametrize("adjoint", [False, True])
def test_gradients(form, adjoint, implementation, x64, rng):
    a = messy_tensor(rng, (3, 7), dtype=np.float64, padding_value=5.0)
    a = jsparse.prepare(a) if form == "prepared" else a
    x = random_values(rng, (3 if adjoint else 7, 5), np.float64)

    @jax.jit
    def product(values, x):
        return jsparse.sparse_dense_matmul(a.with_values(values), x, adjoint_a=adjoint)

    assert_close(product(a.values, x), (dense_of(a).T if adjoint else dense_of(a)) @ x, 1e-12)
    check_grads(product, (a.values, x), 2, ("fwd", "rev"))


def test_rows_without_entries_may_hold_nan(implementation):
    a = SparseTensor(jnp.array([[0, 1], [5, 0], [1, -1]]), [2.0, np.nan, np.inf], (2, 2))
    x = jnp.tile(jnp.array([[np.nan], [3.0]]), 8)
    value, pullback = jax.vjp(lambda values, x: a.with_values(values) @ x, a.values, x)
    assert_close(value, np.tile([[6.0], [0.0]], 8))
    assert_close(pullback(jnp.ones((2, 8))), (np.array([24, 0, 0]), np.tile([[0.0], [2.0]], 8)))


def test_operand_transposed_inside_jit(implementation):
    a = SparseTensor([[0, 1]], [1.0], (2, 2))
    product = jax.jit(lambda x: a @ x.T)
    assert product(jnp.array([[1.0, 2.0], [3.0, 4.0]])).tolist() == [[2, 4], [0, 0]]
    wide = jnp.arange(16.0).reshape(8, 2)
    assert product(wide).tolist() == [wide[:, 1].tolist(), [0] * 8]


def test_batch_times_vector():
    a = SparseTensor([[0, 0, 0], [0, 1, 1], [1, 0, 1]], [1.0, 2.0, 3.0], (2, 2, 2))
    assert (a @ jnp.array([1.0, 10.0])).tolist() == [[1, 20], [30, 0]]


@pytest.mark.promotes
@pytest.mark.parametrize(
    ("left", "right"), [(np.int32, np.int32), (np.int32, np.float32), (np.float32, jnp.bfloat16)]
)
def test_dtypes_promote_as_in_jax(left, right, implementation, rng):
    a, x = messy_tensor(rng, (3, 5), dtype=left), random_values(rng, (5, 6), right)
    assert (a @ x).dtype == jnp.result_type(left, right)
    assert_close(a @ x, dense_of(a) @ x.astype(np.float64))


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("a", "b", "shape"),
    [
        ((3, 6), (6, 4), (3, 4)),
        ((2, 3, 6), (6, 4), (2, 3, 4)),
        ((1, 3, 6), (2, 6, 4), (5, 2, 3, 4)),
    ],
)
def test_sampled_matmul(a, b, shape, implementation, rng):
    a, b, pattern = random_values(rng, a), random_values(rng, b), messy_tensor(rng, shape)
    expected = (a @ b) * (dense_of(pattern.with_values(np.ones(pattern.capacity, np.float32))) > 0)
    assert_close(jsparse.sampled_matmul(a, b, pattern), expected)
    flipped = jsparse.sampled_matmul(a.mT, b.mT, pattern, transpose_a=True, transpose_b=True)
    assert_close(flipped, expected)
    if len(shape) == 2:
        assert_close(jsparse.sampled_matmul(a, b, jsparse.prepare(pattern)), expected)


@pytest.mark.sweep(2)
def test_sampled_matmul_gradients(implementation, x64, rng):
    sample = functools.partial(jsparse.sampled_matmul, pattern=messy_tensor(rng, (3, 4)))
    operands = [random_values(rng, shape, np.float64) for shape in ((3, 6), (6, 4))]
    check_grads(jax.jit(lambda a, b: sample(a, b).values), operands, 2, ("fwd", "rev"))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 2), "inner lengths 5 and 4 differ"), ((), "scalar"), ((3, 5, 2), "do not broadcast")],
)
def test_mismatched_shapes(shape, message, rng):
    with pytest.raises(ValueError, match=message):
        messy_tensor(rng, (2, 3, 5)) @ jnp.ones(shape)


@pytest.mark.parametrize("sort", [jsparse.prepare, jsparse.reorder])
def test_data_for_each_slot_follows_the_order(rng, sort):
    a = messy_tensor(rng, (4, 5))
    weights = np.arange(a.capacity, dtype=np.float32)
    ordered, order = sort(a, return_order=True)
    assert_close(ordered.with_values(weights[order]), dense_of(a.with_values(weights)))
    again, same = sort(ordered, return_order=True)
    assert_close(again.with_values(weights[order][same]), dense_of(a.with_values(weights)))
