"""The ids and coordinates of a gradient are never taken for numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jsparse
from jsparse import train

from helpers import assert_close, entries_of

pytestmark = pytest.mark.promotes

PLACES = [[1, 2], [3, 3]]


def matrix():
    return jsparse.SparseTensor(PLACES, [1.0, 1.0], (4, 4))


def total(tensor):
    return tensor.values.sum()


def step(tx, grads, params):
    return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("is_tensor", [False, True])
@pytest.mark.parametrize(
    "misuse",
    [
        lambda g, p: step(optax.sgd(0.1), g, p),
        lambda g, p: step(optax.adam(0.1), g, p),
        lambda g, p: step(optax.clip(1.0), g, p),
        lambda g, p: step(optax.clip_by_global_norm(1.0), g, p),
        lambda g, p: optax.tree.norm(g),
        lambda g, p: optax.tree.cast(g, jnp.bfloat16),
        lambda g, p: jax.tree.map(jnp.add, g, g),
        lambda g, p: jax.tree.map(lambda x: 2 * x, g),
        lambda g, p: jax.tree.map(lambda x: x.mean(), g),
    ],
)
def test_arithmetic_on_the_leaves_names_the_remedy(misuse, is_tensor, is_jitted):
    params = matrix() if is_tensor else jnp.ones(4)
    grads = jsparse.grad(total if is_tensor else lambda t: t[1])(params)
    with pytest.raises((TypeError, ValueError), match=r"jsparse\.train\.lazy"):
        (jax.jit(misuse) if is_jitted else misuse)(grads, params)


def test_a_copy_of_the_leaves_to_numpy_names_the_remedy():
    with pytest.raises(TypeError, match="is_leaf"):
        jax.tree.map(np.asarray, jsparse.grad(total)(matrix()))


def test_other_keys_fail_as_before():
    with pytest.raises(NotImplementedError, match="real"):
        _ = jax.random.key(0).real


def test_the_gradient_of_a_tensor_is_a_tensor():
    a = matrix()
    for gradient in jsparse.grad(total)(a), jax.jit(jsparse.grad(total))(a):
        assert jax.tree.structure(gradient) == jax.tree.structure(a)
        np.testing.assert_array_equal(gradient.indices, a.indices, strict=True)
        assert_close(gradient @ jnp.arange(4.0), np.array([0, 2, 0, 3]))
        assert train.global_norm(gradient) == pytest.approx(2**0.5)
    with pytest.raises(TypeError, match="SparseTensor coordinates"):
        optax.tree.norm(gradient.with_values(gradient.values / 2))


def test_the_gradient_of_plain_jax_can_be_read():
    gradient = jax.grad(total, allow_int=True)(matrix())
    assert "values=[1. 1.]" in repr(gradient)
    for read in jsparse.to_dense, jsparse.SparseTensor.to_scipy:
        with pytest.raises(TypeError, match=r"original\.with_values.*train\.lazy"):
            read(gradient)
    assert entries_of(matrix().with_values(gradient.values)) == [((1, 2), 1), ((3, 3), 1)]


@pytest.mark.parametrize("gradient_of", [jsparse.grad(total), jax.grad(total, allow_int=True)])
@pytest.mark.parametrize(
    "tx",
    [
        train.sgd(0.1),
        train.lazy(optax.sgd(0.1)),
        train.multi_steps(optax.sgd(0.1), 1, capacity=None),
    ],
    ids=["ours", "lazy", "multi_steps"],
)
def test_our_steps_keep_the_places(tx, gradient_of):
    a = matrix()
    grads, state = gradient_of(a), tx.init(a)
    for params in a, None:
        new = optax.apply_updates(a, tx.update(grads, state, params)[0])
        assert new.indices.tolist() == PLACES
        assert_close(new.values, np.full(2, 0.9))


def test_lazy_takes_the_sums_of_an_accumulator():
    a, accumulator, tx = matrix(), train.Accumulator(2), train.lazy(optax.sgd(0.5))
    grads = jsparse.grad(total)(a)
    grads, _ = accumulator.take(accumulator.add(grads, accumulator.init(grads)))
    assert entries_of(step(tx, grads, a)) == [((1, 2), 0.5), ((3, 3), 0.5)]


def test_the_dense_side_of_combined_neither_counts_nor_moves_coordinates():
    params = {"a": matrix(), "table": jnp.ones(4)}
    grads = jsparse.grad(lambda p: total(p["a"]) + p["table"][1])(params)
    dense = optax.chain(
        optax.clip_by_global_norm(2.0), optax.add_decayed_weights(1), optax.sgd(0.25)
    )
    new = step(train.Combined(train.sgd(1.0), dense, grads), grads, params)
    assert entries_of(new["a"]) == [((1, 2), 0.5), ((3, 3), 0.5)]


def test_a_sum_over_devices_keeps_the_places():
    def reduced(scale):
        grads = jsparse.grad(lambda a: scale * total(a))(matrix())
        grads = train.all_reduce_gradients(grads, "devices", "sum")
        return grads.indices, grads.values

    indices, values = jax.vmap(reduced, axis_name="devices")(jnp.array([1.0, 2.0]))
    assert (indices[0].tolist(), values[0].tolist()) == (PLACES, [3, 3])
