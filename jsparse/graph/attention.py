"""Attention along the edges of a graph."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike, Scalar
from jsparse._core.checks import as_dense, as_scalar, require_real
from jsparse._core.dtypes import accumulator_dtype, float_dtype
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.graph.edges import as_adjacency
from jsparse.kernels.shared.hashing import scramble
from jsparse.kernels.softmax.kernel import row_softmax
from jsparse.ops.linalg.messages import reduce_messages
from jsparse.ops.tensor.ordering import pattern_of


@overload
def attend(
    a: SparseTensor,
    scores: ArrayLike,
    x: ArrayLike,
    *,
    dropout: Scalar = ...,
    key: Array | None = ...,
    return_weights: Literal[False] = ...,
    implementation: Implementation | None = ...,
) -> Array: ...
@overload
def attend(
    a: SparseTensor,
    scores: ArrayLike,
    x: ArrayLike,
    *,
    dropout: Scalar = ...,
    key: Array | None = ...,
    return_weights: Literal[True],
    implementation: Implementation | None = ...,
) -> tuple[Array, Array]: ...
def attend(
    a: SparseTensor,
    scores: ArrayLike,
    x: ArrayLike,
    *,
    dropout: Scalar = 0.0,
    key: Array | None = None,
    return_weights: bool = False,
    implementation: Implementation | None = None,
) -> Array | tuple[Array, Array]:
    """The softmax of `scores` over each row of `a`, and then the weighted sum of `x[column]`.

    Each slot of `a` is an edge of its own, and the values of `a` are ignored. A score of -inf hides
    its edge, and a row that is left without edges gives zeros. bfloat16 and float16 are computed in
    float32. `scores` and `x` are both differentiable, and neither the forward nor the backward pass
    stores a row of `x` for each edge.

    Args:
        a: `[m, n]` edges, from a column's node to a row's. It is fastest when prepared.
        scores: `[a.capacity, heads]`, in the order of the slots of `a`; or `[a.capacity]`.
        x: `[n, heads, ...]`; or `[n, ...]`, if the scores have no heads.
        dropout: The chance that a weight is set to zero after the softmax, for each edge and head
            apart. The other weights are divided by `1 - dropout`.
        key: A random key, which dropout needs.
        return_weights: Also returns the weights that were used, in the shape of `scores`. Those of
            padding are zero.
        implementation: Forces the "xla" or the "native" kernels.

    Returns:
        `[m, *x.shape[1:]]`, or that and the weights.

    Examples:
        >>> a = jsparse.SparseTensor([[0, 0], [0, 1], [1, 1]], [1.0, 1.0, 1.0], (2, 2))
        >>> scores, x = jnp.array([5.0, 5.0, -1.0]), jnp.array([2.0, 4.0])
        >>> print(*jsparse.graph.attend(a, scores, x, return_weights=True))
        [3. 4.] [0.5 0.5 1. ]
    """
    a, scores, x = as_adjacency(a), as_dense(scores, "scores"), as_dense(x, "x")
    _check_shapes(a, scores, x)
    require_real(scores, "scores")
    with use_implementation(implementation):
        return _attend(a, scores, x, _as_dropout(dropout, key), bool(return_weights))


def _check_shapes(a: SparseTensor, scores: Array, x: Array) -> None:
    if scores.ndim > 2 or scores.shape[:1] != (a.capacity,):
        raise ValueError(
            f"`scores` has shape {scores.shape}, but must be [{a.capacity}, heads] or "
            f"[{a.capacity}]: a row for each slot of `a`, padding included. Compute them with "
            "graph.additive_scores or sampled_matmul(..., heads=True), or from a.indices."
        )
    if x.shape[: scores.ndim] != (expected := (a.shape[1], *scores.shape[1:])):
        raise ValueError(
            f"`x` has shape {x.shape}, but must start with {expected}: a row for each column of "
            "`a`, and then the heads of `scores`, if it has any. Reshape [n, heads * depth] to "
            "[n, heads, depth]."
        )


def _as_dropout(dropout: Scalar, key: Array | None) -> tuple[Array, Array] | None:
    """The rate and the key, unless nothing can be dropped."""
    rate = as_scalar(dropout, "dropout")
    if is_concrete(dropout):
        if not 0 <= np.asarray(dropout) <= 1:
            raise ValueError(f"`dropout` is {dropout}, but must be a chance from 0 to 1.")
        if np.asarray(dropout) == 0:
            return None
    if key is None:
        raise ValueError(
            f"`dropout` is {dropout}, but `key` is None. Pass a key from jax.random, or dropout=0 "
            "when not training."
        )
    return rate, key


@jax.jit(static_argnums=4)
def _attend(
    a: SparseTensor,
    scores: Array,
    x: Array,
    dropout: tuple[Array, Array] | None,
    return_weights: bool,
) -> Array | tuple[Array, Array]:
    dtype, pattern = float_dtype(jnp.result_type(scores, x)), pattern_of(a)
    wide = jnp.finfo(accumulator_dtype(dtype)).dtype
    by_head = scores[:, None] if scores.ndim == 1 else scores
    weights = row_softmax(by_head.astype(wide), pattern, *a.shape)
    if dropout is not None:
        weights = _dropped(weights, *dropout)
    weights = weights.reshape(scores.shape)
    out = reduce_messages(weights, x, pattern, a.shape[0], dtype, "sum")
    return (out, weights.astype(float_dtype(scores.dtype))) if return_weights else out


def _dropped(weights: Array, rate: Array, key: Array) -> Array:
    """XLA fuses a hash into both passes. JAX's own bits take as long as all the attention."""
    first, second = jax.random.bits(key, (2,), np.uint32)
    slots, heads = (jax.lax.broadcasted_iota(np.uint32, weights.shape, axis) for axis in (0, 1))
    noise = scramble(scramble(slots ^ first) + second + heads)
    uniform, rate = (noise >> 8).astype(weights.dtype) / 2**24, rate.astype(weights.dtype)
    return jnp.where(uniform >= rate, weights / jnp.where(rate < 1, 1 - rate, 1), 0)
