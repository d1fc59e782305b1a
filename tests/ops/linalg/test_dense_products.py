import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse

from helpers import assert_close, dense_of, messy_tensor, random_values, stored

# Large enough for skipping to pay, and no multiple of any block.
M, K, N = 1100, 601, 499


def factor(rng, shape, zeros, dtype=np.float32):
    """Small integers, whose products and sums are exact."""
    return (rng.integers(-3, 4, shape, np.int8) * (rng.random(shape, "f4") >= zeros)).astype(dtype)


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
def test_sparse_matmul_is_the_dense_product(implementation, rng, flip_a, flip_b):
    dtype = jnp.bfloat16 if flip_a == flip_b else np.float32
    for zeros_in_a, zeros_in_b in [(0.97, 0), (0, 0.8), (0, 0)]:
        a, b = factor(rng, (M, K), zeros_in_a, dtype), factor(rng, (K, N), zeros_in_b)
        a[5] = 1
        product = jsparse.sparse_matmul(
            a.T if flip_a else a, b.T if flip_b else b, flip_a, flip_b, True, True
        )
        assert product.dtype == np.float32
        assert np.array_equal(product, a.astype(np.float32) @ b)


@pytest.mark.parametrize("flip", [False, True])
def test_zeros_get_their_true_gradient(implementation, rng, flip):
    a, b, cotangent = factor(rng, (M, K), 0.95), factor(rng, (K, N), 0), factor(rng, (M, N), 0.9)

    def product(a, b):
        return jsparse.sparse_matmul(a.T if flip else a, b.T if flip else b, flip, flip, True)

    for_a, for_b = jax.jit(lambda a, b, x: jax.vjp(product, a, b)[1](x))(a, b, cotangent)
    assert np.array_equal(for_a, cotangent @ b.T)
    assert np.array_equal(for_b, a.T @ cotangent)


def test_the_native_kernel_skips_zeros_in_both_passes(implementation, rng):
    """A skipped zero never meets the NaN that it would be multiplied by."""
    a, b = factor(rng, (M, K), 0.95), factor(rng, (K, N), 0)
    cotangent = np.ones((M, N), np.float32)
    a[0] = a[:, 0] = 0
    b[0] = cotangent[0] = np.nan
    product, pull = jax.vjp(functools.partial(jsparse.sparse_matmul, a, a_is_sparse=True), b)
    skips = implementation == "native" and jax.default_backend() == "cpu"
    assert [np.isfinite(x).all() for x in (product, *pull(cotangent))] == [skips, skips]


@pytest.mark.parametrize("flip", [False, True])
def test_a_batch_of_either_factor_or_an_empty_one(rng, flip):
    def product(a, b):
        return jsparse.sparse_matmul(a.T if flip else a, b.T if flip else b, flip, flip, True, True)

    def run(a, b):
        in_a, in_b = jax.vmap(product, (0, None))(a, b[0]), jax.vmap(product, (None, 0))(a[0], b)
        return in_a, in_b, product(a[0, :, :0], b[0, :0])

    a, b = random_values(rng, (2, 3, 4)), random_values(rng, (2, 4, 5))
    assert_close(jax.jit(run)(a, b), (a @ b[0], a[0] @ b, np.zeros((3, 5))))


def test_sampled_addmm_of_a_batch(rng):
    matrices = [messy_tensor(rng, (4, 5)) for _ in range(2)]
    mat1, mat2 = random_values(rng, (2, 4, 3)), random_values(rng, (2, 3, 5))
    indices, values = (
        np.stack([a.indices for a in matrices]),
        np.stack([a.values for a in matrices]),
    )
    _, results, shape = jsparse.sampled_addmm(indices, values, (4, 5), mat1, mat2, 0.5, -2)
    assert shape == (4, 5)
    for a, result, product in zip(matrices, np.asarray(results), mat1 @ mat2, strict=True):
        assert_close(a.with_values(result), 0.5 * dense_of(a) - 2 * stored(a) * product)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jsparse.sparse_matmul(x, x), ValueError, "inner lengths 3 and 2"),
        (lambda x: jsparse.sparse_matmul(x, x[0]), ValueError, "must be a matrix"),
        (lambda x: jsparse.sparse_matmul(x, x.T.astype(int)), TypeError, "float32 or bfloat16"),
        (lambda x: jsparse.sparse_matmul(jsparse.eye(2), x), TypeError, "dense array"),
        (lambda x: jsparse.sampled_addmm([[0, 0]], [1.0], (2, 3), x, x.T), ValueError, "need"),
        (lambda x: jsparse.sampled_addmm([[0, 2]], [1.0], (2, 2), x, x.T), ValueError, "holds 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3), np.float32))
