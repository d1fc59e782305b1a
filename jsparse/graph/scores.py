"""Attention scores from a term for each end of an edge."""

import jax
import jax.numpy as jnp
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_dense, require_real
from jsparse._core.dtypes import accumulator_dtype, float_dtype
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.graph.edges import as_adjacency
from jsparse.kernels.scores.kernel import rectified_sums
from jsparse.ops.tensor.ordering import pattern_of


def additive_scores(
    a: SparseTensor,
    target_terms: ArrayLike,
    source_terms: ArrayLike,
    *,
    negative_slope: float = 0.2,
    implementation: Implementation | None = None,
) -> Array:
    """`leaky_relu(target_terms[row] + source_terms[column])` for each slot, and 0 for padding.

    These are the scores of a graph attention network, as `attend` takes them. Indexing the terms by
    `a.indices` gives the same, but takes more time and memory. Both terms are differentiable.

    Args:
        a: `[m, n]` edges, whose values are ignored. It is fastest when prepared.
        target_terms: `[m, heads]` or `[m]`.
        source_terms: `[n, heads]` or `[n]`.
        negative_slope: A static factor for the negative sums. With 1 they stay as they are.
        implementation: Forces the "xla" or the "native" kernels.

    Returns:
        `[a.capacity, heads]` or `[a.capacity]`.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 1]], [1.0, 1.0], (1, 2))
        >>> print(jsparse.graph.additive_scores(a, jnp.array([1.0]), jnp.array([2.0, -6.0])))
        [ 3. -1.]
    """
    a = as_adjacency(a)
    targets = as_dense(target_terms, "target_terms", min_rank=1)
    sources = as_dense(source_terms, "source_terms", min_rank=1)
    have_same_heads = targets.ndim <= 2 and targets.shape[1:] == sources.shape[1:]
    if not have_same_heads or a.shape != (targets.shape[0], sources.shape[0]):
        raise ValueError(
            f"`a`, `target_terms` and `source_terms` have the shapes {a.shape}, {targets.shape} "
            f"and {sources.shape}, but must be [m, n], [m, heads] and [n, heads], or have no "
            "heads. Sum each head's features to one number first."
        )
    require_real(targets, "target_terms")
    require_real(sources, "source_terms")
    if not is_concrete(negative_slope):
        raise TypeError(
            "`negative_slope` is traced, but must be known outside jit. To learn it, pass "
            "negative_slope=1 and apply jax.nn.leaky_relu to the result."
        )
    with use_implementation(implementation):
        return _scores(a, targets, sources, float(negative_slope))


@jax.jit(static_argnums=3)
def _scores(a: SparseTensor, targets: Array, sources: Array, slope: float) -> Array:
    dtype = float_dtype(jnp.result_type(targets, sources))
    terms = (x[:, None] if x.ndim == 1 else x for x in (targets, sources))
    of_rows, of_cols = (x.astype(accumulator_dtype(dtype)) for x in terms)
    scores = rectified_sums(of_rows, of_cols, pattern_of(a), slope)
    return scores.reshape(a.capacity, *targets.shape[1:]).astype(dtype)
