import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jsparse
from jsparse.graph import additive_scores

from helpers import assert_close, messy_tensor, random_values
from messages import awkward_graph, by_row, entries
from transforms import check_transforms


@jax.jit
def with_gradients(a, targets, sources, cotangent):
    score = functools.partial(additive_scores, a, negative_slope=-0.5)
    scores, pullback = jax.vjp(score, targets, sources)
    return scores, *pullback(cotangent)


@pytest.mark.parametrize("heads", [(), (5,)])
def test_equals_numpy(heads, implementation, rng):
    unsorted = awkward_graph(rng)
    for a in (unsorted, jsparse.prepare(unsorted).T):
        targets, sources = (random_values(rng, (n, *heads)) for n in a.shape)
        slots, rows, cols = entries(a)
        cotangent = np.full((a.capacity, *heads), np.nan, np.float32)
        cotangent[slots] = random_values(rng, (len(slots), *heads))
        sums = targets[rows] + sources[cols]
        slopes = np.where(sums < 0, -0.5, 1)
        expected = (
            by_row(np.add, slopes * sums, slots, a.capacity),
            by_row(np.add, slopes * cotangent[slots], rows, a.shape[0]),
            by_row(np.add, slopes * cotangent[slots], cols, a.shape[1]),
        )
        assert_close(with_gradients(a, targets, sources, cotangent), expected, 1e-4)


def example(rng, dtype=np.float32):
    """No sum is near zero, where the scores have a kink."""
    signs = rng.choice([-1, 1], (4, 2))
    return messy_tensor(rng, (4, 5)), (2 * signs).astype(dtype), rng.random((5, 2)).astype(dtype)


def test_transforms(rng):
    check_transforms(additive_scores, [example(rng), example(rng)], rng)


@pytest.mark.slow
def test_second_derivatives(implementation, x64, rng):
    a, *terms = example(rng, np.float64)
    a = jsparse.prepare(a)
    check_grads(jax.jit(lambda *terms: jnp.sin(additive_scores(a, *terms))), terms, order=2)


def test_errors(rng):
    a, targets, sources = example(rng)
    with pytest.raises(ValueError, match=r"must be \[m, n\], \[m, heads\] and \[n, heads\]"):
        additive_scores(a, sources, targets)
    with pytest.raises(TypeError, match="`negative_slope` is traced"):
        jax.jit(lambda x: additive_scores(a, targets, sources, negative_slope=x))(0.1)
