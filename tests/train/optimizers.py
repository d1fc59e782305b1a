"""Every optimiser, and a small model to train with them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jsparse
from jsparse._core.slices import is_slices
from jsparse.train import rules

from helpers import random_values

NAMES = rules.__all__
ALL_OPTIONS = {
    "weight_decay": 0.1,
    "catch_up_decay": True,
    "gradient_bounds": (-1.0, 1.5),
    "weight_bounds": (-2.0, 0.9),
    "stochastic_rounding": True,
}


def make(name, learning_rate=0.1, **settings):
    return getattr(jsparse.train, name)(learning_rate, **settings)


def messy_slices(rng, shape, dtype=np.float32):
    """Touches three rows, one of them three times, and has padding that holds NaN."""
    a, b, c = rng.choice(shape[0], 3, replace=False)
    ids = np.array([b, -1, a, b, shape[0], c, b, -5], np.int32)
    values = random_values(rng, (len(ids), *shape[1:]), dtype)
    values[[1, 4, 7]] = np.nan
    return jsparse.IndexedSlices(values, jnp.asarray(ids), shape)


def touched(slices):
    return np.isin(np.arange(slices.shape[0]), slices.indices)


def dense_step(tx, grads, state, params, **extra):
    """optax's own step, on gradients that it gets dense."""
    grads = jax.tree.map(lambda x: densely(x) if is_slices(x) else x, grads, is_leaf=is_slices)
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def densely(slices):
    zeros = jnp.zeros(slices.shape, slices.dtype)
    return zeros.at[slices.indices].add(slices.values, mode="drop", wrap_negative_indices=False)


def only_rows(is_touched, new, old):
    """`new`, but with `old`'s untouched rows in each leaf of the table's height."""

    def choose(path, x):
        if np.shape(x)[:1] != is_touched.shape:
            return x
        return np.where(is_touched.reshape(-1, *[1] * (x.ndim - 1)), x, before[path])

    before = dict(jax.tree.leaves_with_path(old))
    return jax.tree.map_with_path(choose, new)


def run(optimizer, params, gradients):
    state = optimizer.init(params)
    for grads in gradients:
        params, state = optimizer.apply(grads, state, params)
    return params, state


def loss_fn(params, ids):
    bags = jsparse.SparseTensor.from_padded(ids)
    pooled = jsparse.embedding_lookup_sparse(params["table"], bags, combiner="mean")
    return ((pooled.astype(np.float32) @ params["w"] - 1) ** 2).mean()


def model_and_batches(rng, batches=4):
    params = {"table": random_values(rng, (12, 3)), "w": random_values(rng, 3)}
    ids = rng.integers(-1, 12, (batches, 2, 3), np.int32)
    return jax.tree.map(jnp.asarray, (params, ids))
