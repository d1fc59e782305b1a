import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jsparse
from jsparse.graph import additive_scores, attend

from helpers import assert_close, messy_tensor, random_values
from messages import attended, awkward_graph
from transforms import check_transforms


@jax.jit
def with_gradients(a, scores, x, cotangent):
    both = functools.partial(attend, a, return_weights=True)
    out, pullback, weights = jax.vjp(both, scores, x, has_aux=True)
    return out, weights, *pullback(cotangent)


def operands_for(rng, a, heads, features, dtype=np.float32):
    scores = 3 * random_values(rng, (a.capacity, *heads), dtype)
    scores[::7], scores[~np.asarray(a.entry_mask())] = -np.inf, np.nan
    return a, scores, *(random_values(rng, (n, *heads, *features), dtype) for n in a.shape[::-1])


@pytest.mark.parametrize(("heads", "features"), [((31,), (2, 2)), ((), (5,))])
def test_equals_numpy(heads, features, implementation, rng):
    a = awkward_graph(rng)
    for matrix in (a, jsparse.prepare(a)):
        operands = operands_for(rng, matrix, heads, features)
        assert_close(with_gradients(*operands), attended(*operands))


def test_double_precision(implementation, x64, rng):
    operands = operands_for(rng, awkward_graph(rng, slots=90), (11,), (), np.float64)
    assert_close(with_gradients(*operands), attended(*operands), 1e-13)


def test_extreme_scores(implementation):
    rows = np.repeat(np.arange(4), 2)
    a = jsparse.SparseTensor(np.stack([rows, np.arange(8) % 2], axis=1), np.zeros(8), (4, 2))
    scores = jnp.array([3e38, -3e38, -1e30, -1e30, -np.inf, -np.inf, np.nan, 0])
    out, _, of_scores, _ = with_gradients(a, scores, jnp.array([2.0, 4.0]), jnp.ones(4))
    np.testing.assert_array_equal(out, [2, 3, 0, np.nan])
    np.testing.assert_array_equal(of_scores[:6], [0, 0, -0.5, 0.5, 0, 0])


def test_narrow_floats_are_summed_in_float32():
    a = jsparse.SparseTensor(np.zeros((3000, 2), int), np.ones(3000), (1, 1))
    out = attend(a, jnp.zeros((3000, 2), jnp.bfloat16), jnp.full((1, 2), 3, jnp.bfloat16))
    assert (out.dtype, out.tolist()) == (jnp.bfloat16, [[3, 3]])


@pytest.mark.parametrize(("shape", "slots"), [((3, 2), 0), ((0, 2), 4), ((3, 0), 4)])
def test_empty_graphs(shape, slots, rng):
    operands = operands_for(rng, messy_tensor(rng, shape, 0, padding=slots), (2,), (3,))
    assert_close(with_gradients(*operands), attended(*operands))


def test_dropout(rng):
    a = jsparse.SparseTensor(rng.integers(0, 9, (20_000, 2)), np.ones(20_000), (9, 9))
    scores, x = random_values(rng, (20_000, 2)), random_values(rng, (9, 2, 3))

    @jax.jit
    def dropped(rate, seed):
        out, weights = attend(
            a, scores, x, dropout=rate, key=jax.random.key(seed), return_weights=True
        )
        return out, weights, jsparse.sparse_dense_matmul(a, x, head_values=weights)

    whole = attended(a, scores, x, x)[1]
    out, weights, from_weights = map(np.asarray, dropped(0.3, 0))
    assert_close(out, from_weights)
    np.testing.assert_allclose(weights, np.where(weights == 0, 0, whole / 0.7), 1e-4)
    # Heads, neighbouring slots and keys are independent. The bound is five standard deviations.
    is_lost, other = weights == 0, np.asarray(dropped(0.3, 1)[1]) == 0
    together = [is_lost.all(axis=1), is_lost[1:] & is_lost[:-1], is_lost & other]
    np.testing.assert_allclose([x.mean() for x in together], 0.09, atol=0.01)
    np.testing.assert_allclose(is_lost.mean(), 0.3, atol=0.012)
    assert_close(dropped(0.0, 0)[1], whole)
    assert not np.any(dropped(1.0, 0)[0])


def test_transforms(rng):
    def layer(a, scores, x, key):
        return attend(a, scores, x, dropout=0.25, key=key, return_weights=True)

    def example(seed):
        scores, x = random_values(rng, (15, 2)), random_values(rng, (5, 2, 3))
        return messy_tensor(rng, (4, 5)), scores, x, jax.random.key(seed)

    check_transforms(layer, [example(0), example(1)], rng)


def test_many_signals_on_one_graph(rng):
    a, scores, x, cotangent = operands_for(rng, awkward_graph(rng, slots=40), (2,), (3,))
    batch = np.stack([scores, 2 * scores])
    results = jax.vmap(with_gradients, (None, 0, None, None))(a, batch, x, cotangent)
    assert_close(tuple(own[1] for own in results), attended(a, batch[1], x, cotangent))


@pytest.mark.slow
def test_a_batch_that_is_split_over_devices(rng):
    def gradient(a, x):
        return jax.grad(lambda x: attend(a, additive_scores(a, x, x), x).sum())(x)

    examples = [(messy_tensor(rng, (5, 5)), random_values(rng, (5, 2))) for _ in range(2)]
    batch, expected = jax.tree.map(lambda *x: np.stack(x), *examples), gradient(*examples[1])
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        gradients = jax.jit(jax.vmap(gradient))(*jax.device_put(batch, jax.P("data")))
    assert_close(np.asarray(gradients)[1], expected)


@pytest.mark.slow
def test_second_derivatives(implementation, x64, rng):
    a = messy_tensor(rng, (4, 5))
    operands = tuple(random_values(rng, shape, np.float64) for shape in [(15, 2), (5, 2, 3)])
    check_grads(jax.jit(functools.partial(attend, a, return_weights=True)), operands, order=2)


def test_errors(rng):
    a, scores, x = messy_tensor(rng, (4, 5)), jnp.ones((15, 2)), jnp.ones((5, 2, 3))
    with pytest.raises(ValueError, match=r"must be \[15, heads\] .* padding included"):
        attend(a, scores[:12], x)
    with pytest.raises(ValueError, match=r"`x` has shape \(5, 6\), but must start with \(5, 2\)"):
        attend(a, scores, x.reshape(5, 6))
    with pytest.raises(ValueError, match="must be a matrix"):
        attend(messy_tensor(rng, (2, 4, 5)), scores, x)
    with pytest.raises(ValueError, match="`key` is None"):
        attend(a, scores, x, dropout=0.5)
    with pytest.raises(ValueError, match="a chance from 0 to 1"):
        attend(a, scores, x, dropout=60, key=jax.random.key(0))
