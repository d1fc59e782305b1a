"""Degree normalisation of graphs."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jsparse._core.checks import require_choice
from jsparse._core.indexing import float_dtype
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import gather_rows, sum_by_row
from jsparse.ops.linalg.matrices import (
    block_diagonal_pattern,
    block_diagonal_shape,
    require_matrix,
    require_square,
    working_dtype,
)

Mode = Literal["symmetric", "row", "column"]


def normalize_adjacency(
    a: SparseTensor, mode: Mode = "symmetric", *, add_self_loops: bool = False
) -> SparseTensor:
    """Divides each edge's weight by the degrees of its ends, as in a graph convolution.

    With `R` and `C` the diagonal matrices of the sums of the rows and of the columns, the result is
    `R^-1/2 A C^-1/2`, `R^-1 A` or `A C^-1`. Where a sum is zero, so are the results. The slots stay
    as they are, and a prepared matrix stays prepared unless loops are added.

    Args:
        a: `[..., m, n]` weights.
        mode: "symmetric", "row" or "column".
        add_self_loops: Normalise `A + I`, which has a further slot for each node.

    Examples:
        >>> edges = jsparse.SparseTensor([[0, 1], [1, 0]], [1.0, 1.0], (2, 2))
        >>> print(jsparse.to_dense(jsparse.normalize_adjacency(edges, "row", add_self_loops=True)))
        [[0.5 0.5]
         [0.5 0.5]]
    """
    require_choice(mode, get_args(Mode), "mode")
    a = _with_self_loops(require_square(a)) if add_self_loops else require_matrix(a)
    return a.with_values(_normalized_weights(a, mode))


@jax.jit
def _with_self_loops(a: SparseTensor) -> SparseTensor:
    nodes = [axis.ravel() for axis in jnp.indices(a.shape[:-1], a.indices.dtype)]
    indices = jnp.concatenate([a.indices, jnp.stack([*nodes, nodes[-1]], axis=1)])
    values = jnp.concatenate([a.values, jnp.ones(len(nodes[0]), a.dtype)])
    return SparseTensor._unchecked(indices, values, a.shape)


@functools.partial(jax.jit, static_argnums=1)
def _normalized_weights(a: SparseTensor, mode: Mode) -> Array:
    weights = jnp.where(a.entry_mask(), a.values.astype(working_dtype(a.dtype)), 0)
    ends = zip(
        ("row", "column"),
        block_diagonal_pattern(a).spelled_out(),
        block_diagonal_shape(a.shape),
        strict=True,
    )
    result = weights
    for side, ids, nodes in ends:
        if mode in (side, "symmetric"):
            degrees = sum_by_row(weights, ids, nodes)
            safe = jnp.where(degrees == 0, 1, degrees)
            scales = jax.lax.rsqrt(safe) if mode == "symmetric" else 1 / safe
            result = result * gather_rows(jnp.where(degrees == 0, 0, scales), ids)
    return result.astype(float_dtype(a.dtype))
