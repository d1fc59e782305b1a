import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse
from jsparse import IndexedSlices

from helpers import assert_close, dense_of, random_values
from train.optimizers import messy_slices


@pytest.fixture
def pooled(rng):
    """A weighted lookup's gradient, which is stored as factors, and its dense value."""
    bags = jsparse.SparseTensor.from_padded(np.array([[1, 1], [4, -1]]))
    weights, targets = random_values(rng, 4), random_values(rng, (2, 2))

    def loss(table):
        return (jsparse.embedding_lookup_sparse(table, bags, weights, "sum") * targets).sum()

    dense = np.zeros((5, 2))
    dense[1], dense[4] = weights[:2].sum() * targets[0], weights[2] * targets[1]
    return jax.jit(jsparse.grad(loss))(jnp.ones((5, 2))), dense


def test_attributes():
    slices = IndexedSlices([[1.0, 2.0], [3.0, 4.0]], [2, -1], (3, 2))
    assert (slices.shape, slices.ndim, slices.capacity, slices.dtype) == ((3, 2), 2, 2, np.float32)
    assert (slices.indices.tolist(), slices.values.tolist()) == ([2, -1], [[1, 2], [3, 4]])
    assert repr(slices) == "IndexedSlices(float32[3, 2], capacity=2, indices=[ 2, -1])"
    assert repr(jax.eval_shape(lambda: slices)) == "IndexedSlices(float32[3, 2], capacity=2)"


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_any_id_is_kept(dtype, x64):
    ids = np.array([np.iinfo(dtype).min, -1, 0, np.iinfo(dtype).max], dtype)
    slices = jax.jit(lambda x: x)(IndexedSlices(jnp.ones(4), jnp.asarray(ids), (3,)))
    for copy in (slices, pickle.loads(pickle.dumps(slices)), jax.device_get(slices)):
        np.testing.assert_array_equal(copy.indices, ids, strict=True)


def test_arithmetic_equals_dense(pooled, rng):
    def combine(a, b, dense):
        return sum([a, 2 * b]) - a / 4, -b * 3, dense + a, b + dense, dense - b, a - dense

    a, (b, dense_b), dense = messy_slices(rng, (5, 2)), pooled, random_values(rng, (5, 2))
    results = jax.jit(combine)(a, b, dense)
    assert_close(results, combine(dense_of(a), dense_b, dense))
    assert [isinstance(x, IndexedSlices) for x in results] == [True] * 2 + [False] * 4


def test_tree_map_cannot_do_arithmetic_on_ids(pooled):
    for function in (lambda x: x / 2, lambda x: -x, lambda x: jnp.clip(x, -1, 1)):
        with pytest.raises(TypeError, match="IndexedSlices ids"):
            jax.tree.map(function, pooled[0])


@pytest.mark.parametrize("factor", [0.0, 3.0])
def test_scaling_every_float_leaf_scales_once(pooled, factor):
    slices, dense = pooled
    scaled = jax.tree.map(lambda x: x * factor if x.dtype == np.float32 else x, slices)
    assert_close(scaled, factor * dense)


def test_a_tree_of_zeros_touches_no_row(pooled):
    assert (jax.tree.map(jnp.zeros_like, pooled[0]).indices == -1).all()


def test_vmap_adds_a_leading_axis(pooled):
    slices, _ = pooled
    batch = jax.vmap(lambda factor: factor * slices)(jnp.array([1.0, 2.0]))
    assert_close(batch.values, np.stack([slices.values, 2 * slices.values]))
    assert batch.indices.shape == (2, slices.capacity)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: IndexedSlices([1.0], [3], (3,)), ValueError, "holds 3"),
        (lambda x: IndexedSlices([1.0], [2**32 + 1], (3,)), ValueError, "does not fit"),
        (lambda x: IndexedSlices([1.0], [0.0], (3,)), TypeError, "integers"),
        (lambda x: IndexedSlices([1.0], [0], (3, 2)), ValueError, "`values` has shape"),
        (lambda x: x + jnp.ones(4), ValueError, "shapes must be equal"),
        (lambda x: x + 1.0, ValueError, "shapes must be equal"),
        (lambda x: x * x, TypeError, "by a scalar"),
        (lambda x: x * jnp.ones(3), TypeError, "by a scalar"),
        (np.asarray, TypeError, "to_dense"),
        (lambda x: setattr(x, "values", 0), AttributeError, "immutable"),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(IndexedSlices([1.0], [0], (3,)))
