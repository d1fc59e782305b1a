"""Graphs that are awkward for kernels, and what passing messages on them gives, by NumPy alone."""

import jax.numpy as jnp
import numpy as np

import jsparse


def awkward_graph(rng, shape=(19, 23), slots=2600, dtype=np.float32):
    """Unsorted, with duplicates, an empty row, a long row and column, and padding that holds NaN.

    Its values are small whole numbers, so that messages tie.
    """
    indices = rng.integers(0, shape, (slots, 2))
    indices[: slots * 4 // 9, 0], indices[slots * 5 // 9 :, 1] = 1, 2
    indices[indices[:, 0] == 0, 0] = -1
    indices[5::31, 1], indices[7::41, 0] = shape[1], shape[0] + 3
    a = jsparse.SparseTensor(jnp.asarray(rng.permutation(indices)), np.zeros(slots), shape)
    return a.with_values(np.where(a.entry_mask(), rng.integers(-2, 3, slots), np.nan).astype(dtype))


def entries(a):
    """The slots that are entries, with their rows and columns."""
    indices = np.asarray(a.indices)
    slots = np.flatnonzero(((indices >= 0) & (indices < a.shape)).all(axis=1))
    return slots, *indices[slots].T


def by_row(ufunc, terms, rows, height, start=0.0):
    out = np.full((height, *terms.shape[1:]), start)
    ufunc.at(out, rows, terms)
    return out


def reduced(a, values, x, reduce, cotangent):
    """The product, and its gradients by `values` and `x`. `values` may have heads."""
    (slots, rows, cols), (m, n) = entries(a), a.shape
    values, x, cotangent = (np.asarray(own, np.float64) for own in (values, x, cotangent))
    features = tuple(range(values.ndim, x.ndim))
    weights = np.expand_dims(values[slots], features)
    messages = weights * x[cols]
    counts = np.ones_like(messages)
    if reduce in ("max", "min"):
        ufunc, start = (np.maximum, -np.inf) if reduce == "max" else (np.minimum, np.inf)
        counts *= messages == by_row(ufunc, messages, rows, m, start)[rows]
    shares = counts if reduce == "sum" else counts / by_row(np.add, counts, rows, m)[rows]
    of_messages = shares * cotangent[rows]
    return (
        by_row(np.add, shares * messages, rows, m),
        by_row(np.add, (of_messages * x[cols]).sum(features), slots, a.capacity),
        by_row(np.add, of_messages * weights, cols, n),
    )


def attended(a, scores, x, cotangent):
    """The result, the weights, and the gradients by `scores` and `x`."""
    (slots, rows, _), m = entries(a), a.shape[0]
    powers = np.exp(np.asarray(scores, np.float64)[slots])
    totals = by_row(np.add, powers, rows, m)[rows]
    weights = by_row(np.add, powers / np.where(totals == 0, 1, totals), slots, a.capacity)
    out, of_weights, of_x = reduced(a, weights, x, "sum", cotangent)
    of_weights[slots] -= by_row(np.add, (weights * of_weights)[slots], rows, m)[rows]
    return out, weights, weights * of_weights, of_x
