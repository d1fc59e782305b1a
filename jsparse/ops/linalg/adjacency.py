"""Degree normalisation of graphs."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.checks import require_choice
from jsparse._core.dtypes import float_dtype, working_dtype
from jsparse._core.failures import report_nans
from jsparse._core.host import on_host, xp
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.products.kernel import gather_rows, sum_by_row
from jsparse.ops.linalg.failures import OnFailure, require_on_failure
from jsparse.ops.linalg.matrices import (
    as_matrix,
    as_square,
    block_diagonal_pattern,
    block_diagonal_shape,
)

Mode = Literal["symmetric", "row", "column"]


def normalize_adjacency(
    a: SparseTensor,
    mode: Mode = "symmetric",
    *,
    add_self_loops: bool = False,
    on_error: OnFailure = "raise",
) -> SparseTensor:
    """Divides each edge's weight by the degrees of its ends, as in a graph convolution.

    With `R` and `C` the diagonal matrices of the sums of the rows and of the columns, the result is
    `R^-1/2 A C^-1/2`, `R^-1 A` or `A C^-1`. Where a sum is zero, so are the results. The slots stay
    as they are, and a prepared matrix stays prepared unless loops are added.

    Args:
        a: `[..., m, n]` weights.
        mode: "symmetric", "row" or "column".
        add_self_loops: Normalise `A + I`, which has a further slot for each node.
        on_error: If the mode is "symmetric" and a sum is negative, and so has no root: "raise",
            under `jit` too, or give "nan" at that node's edges. An exported function, which cannot
            raise, gives NaN.

    Examples:
        >>> edges = jsparse.SparseTensor([[0, 1], [1, 0]], [1.0, 1.0], (2, 2))
        >>> print(jsparse.to_dense(jsparse.normalize_adjacency(edges, "row", add_self_loops=True)))
        [[0.5 0.5]
         [0.5 0.5]]
    """
    require_choice(mode, get_args(Mode), "mode")
    require_on_failure(on_error)
    a = with_self_loops(as_square(a)) if add_self_loops else as_matrix(a)
    weights, least = _normalized_weights(a, mode)
    if least is not None and on_error == "raise":
        weights = report_nans(weights, least < 0, _describe_degree, least)
    return a.with_values(weights)


def _describe_degree(degree: np.ndarray) -> str:
    return (
        f"A row or a column of `a` adds up to {degree:.3g}, but mode='symmetric' takes the root of "
        "each sum, so none may be negative. Use mode='row', or normalise abs(a)."
    )


@on_host
@keeps_patterns
@jax.jit
def with_self_loops(a: SparseTensor) -> SparseTensor:
    nodes = [axis.ravel() for axis in xp.indices(a.shape[:-1], a.indices.dtype)]
    indices = xp.concatenate([a.indices, xp.stack([*nodes, nodes[-1]], axis=1)])
    values = xp.concatenate([a.values, xp.ones(len(nodes[0]), a.dtype)])
    return SparseTensor._unchecked(indices, values, a.shape)


@at_round_sizes("slots")
@jax.jit(static_argnums=1)
def _normalized_weights(a: SparseTensor, mode: Mode) -> tuple[Array, Array | None]:
    """The new weights; and the least of the degrees, if a negative one would have no root."""
    weights = jnp.where(a.entry_mask(), a.values.astype(working_dtype(a.dtype)), 0)
    ends = zip(
        ("row", "column"),
        block_diagonal_pattern(a).spelled_out(),
        block_diagonal_shape(a.shape),
        strict=True,
    )
    result, least = weights, jnp.zeros((), weights.real.dtype)
    for side, ids, nodes in ends:
        if mode in (side, "symmetric"):
            degrees = sum_by_row(weights, ids, nodes)
            least = jnp.minimum(least, jnp.where(degrees.real < 0, degrees.real, 0).min(initial=0))
            safe = jnp.where(degrees == 0, 1, degrees)
            scales = jax.lax.rsqrt(safe) if mode == "symmetric" else 1 / safe
            result = result * gather_rows(jnp.where(degrees == 0, 0, scales), ids)
    can_fail = mode == "symmetric" and a.dtype.kind not in "buc"
    return result.astype(float_dtype(a.dtype)), least if can_fail else None
