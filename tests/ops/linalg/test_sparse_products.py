import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse

from helpers import assert_close, dense_of, messy_tensor
from matrices import densify, derivatives


def structure(x):
    return dense_of(x.with_values(np.ones(x.capacity, np.float32)))


@pytest.mark.sweep(2)
def test_product_is_exact_and_in_row_major_order(rng, implementation):
    a, b = messy_tensor(rng, (20, 9), 90), messy_tensor(rng, (9, 30), 100)
    product = a @ b
    assert product.indices.tolist() == np.argwhere(structure(a) @ structure(b)).tolist()
    assert_close(product, dense_of(a) @ dense_of(b))


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3, 4), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 2)), ((4,), (2, 4, 3)), ((4,), (4,))],
)
def test_batches_and_vectors_broadcast(rng, left, right):
    a, b = messy_tensor(rng, left, dtype=np.int32), messy_tensor(rng, right, dtype=np.int32)
    assert_close(jax.jit(lambda a, b: a @ b)(a, b), dense_of(a) @ dense_of(b))


@pytest.mark.parametrize("planned", [False, True])
def test_complex_derivatives_match_dense_jax(rng, x64, planned):
    a, b = (messy_tensor(rng, shape, dtype=np.complex128) for shape in [(4, 5), (3, 4)])
    a, flags = jsparse.prepare(a), {"adjoint_a": True, "transpose_b": True}
    product = functools.partial(jsparse.sparse_sparse_matmul, **flags)
    product = jsparse.plan_matmul(a, b, **flags) if planned else product

    def ours(left, right):
        return densify(product(a.with_values(left), b.with_values(right)))

    def dense(left, right):
        return densify(a.with_values(left)).conj().T @ densify(b.with_values(right)).T

    inputs = (a.values, b.values)
    assert_close(derivatives(ours, *inputs), derivatives(dense, *inputs), 1e-10)


def test_gradients_in_xla(rng):
    a, b = messy_tensor(rng, (4, 5)), messy_tensor(rng, (5, 3))
    plan, weights = jsparse.plan_matmul(a, b), rng.standard_normal((4, 3), np.float32)

    def gradients(product):
        def loss(left, right):
            return (product(a.with_values(left), b.with_values(right)) * weights).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(a.values, b.values)

    with jsparse.use_implementation("xla"):
        actual = gradients(lambda a, b: densify(plan(a, b)))
    assert_close(actual, gradients(lambda a, b: densify(a) @ densify(b)))


def test_cost_follows_the_entries_not_the_shape():
    n = 2**31 - 1
    a = jsparse.SparseTensor([[7, n - 1, 5], [7, 3, 5], [6, 3, 5]], [2.0, 3.0, 4.0], (n, n, n))
    b = jsparse.SparseTensor([[7, 5, n - 2], [8, 5, 0]], [10.0, 20.0], (n, n, n))
    product = a @ b
    assert product.indices.tolist() == [[7, 3, n - 2], [7, n - 1, n - 2]]
    assert product.values.tolist() == [30, 20]


@pytest.mark.sweep(2)
def test_overflow_names_the_capacity_that_is_needed(implementation):
    column = jsparse.SparseTensor([[0, 0], [1, 0], [2, 0]], [1.0, 2.0, 3.0], (3, 1))

    def outer(x, **options):
        return jsparse.sparse_sparse_matmul(x, x, transpose_b=True, capacity=4, **options)

    with pytest.raises(Exception, match="Pass capacity=9 or more"):
        jax.block_until_ready(jax.jit(outer)(column))
    assert outer(column, on_error="drop").values.tolist() == [1, 2, 3, 2]
    assert np.isnan(outer(column, on_error="nan").values).all()


def test_size_under_jit():
    eye = jsparse.diags(jnp.ones(3000))
    assert jax.eval_shape(lambda x: eye.with_values(x) @ eye, eye.values).capacity == 3000
    with pytest.raises(ValueError, match=r"up to 9000000 entries\. Pass capacity="):
        jax.eval_shape(lambda a: a @ a, eye)
    with pytest.raises(TypeError, match="plan_matmul outside jit"):
        jax.eval_shape(jsparse.plan_matmul, eye, eye)


def test_a_plan_refuses_other_patterns():
    a = jsparse.SparseTensor([[0, 1], [1, 2]], [2.0, 3.0], (3, 3))
    other = jsparse.SparseTensor([[1, 2], [0, 1]], [2.0, 3.0], (3, 3))
    plan, run = jsparse.plan_matmul(a, a), jax.jit(lambda plan, a, b: plan(a, b))
    assert run(plan, a, a).values.tolist() == [6]
    with pytest.raises(Exception, match="do not have the indices that were planned"):
        jax.block_until_ready(run(plan, a, other))
    with pytest.raises(ValueError, match=r"`b` has shape .* but the plan is for"):
        plan(a, jsparse.SparseTensor([[0, 1]], [2.0], (3, 3)))
    with pytest.raises(ValueError, match="do not have the indices that were planned"):
        plan(a, jsparse.SparseTensor([[0, 1], [1, 2], [2, 2]], [2.0, 3.0, 4.0], (3, 3)))
    padded = jsparse.SparseTensor([[0, 1], [-1, -1], [1, 2]], [2.0, np.nan, 5.0], (3, 3))
    assert plan(a, padded).values.tolist() == [10]


def test_narrow_floats_are_summed_in_float32():
    row = jsparse.from_dense(np.ones((1, 1024), jnp.bfloat16))
    product = jsparse.sparse_sparse_matmul(row, row, transpose_b=True)
    assert (product.values.tolist(), product.dtype) == ([1024], jnp.bfloat16)


def test_bad_arguments():
    a = jsparse.SparseTensor([[0, 1]], [2.0], (2, 3))
    with pytest.raises(ValueError, match="the inner lengths 3 and 2 differ"):
        a @ a
    with pytest.raises(ValueError, match="only one of `transpose_a` and `adjoint_a`"):
        jsparse.sparse_sparse_matmul(a, a, transpose_a=True, adjoint_a=True)
    with pytest.raises(TypeError, match="`b` must be a SparseTensor"):
        jsparse.sparse_sparse_matmul(a, np.ones((3, 2)))
