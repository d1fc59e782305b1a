"""Edge weights in the form that sampling reads, and the rows of a graph that it draws from."""

import dataclasses
import warnings
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_dense, require_choice, require_real
from jsparse._core.dtypes import working_dtype
from jsparse._core.failures import guard
from jsparse._core.indexing import computed_at_once, is_concrete
from jsparse._core.tensor import SparseTensor
from jsparse.graph.edges import as_adjacency
from jsparse.kernels.compress.kernel import CompressedRows
from jsparse.kernels.neighbors.draw import Rows
from jsparse.kernels.neighbors.trees import sum_trees
from jsparse.kernels.products.compressed import compressed_rows, values_of
from jsparse.ops.tensor.ordering import is_known_sorted, pattern_alone, pattern_of

OnBadWeight = Literal["raise", "drop"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PreparedWeights:
    """Edge weights in the form that sampling reads, as `prepare_weights` returns them.

    It is a pytree, so it can be an argument of a jitted step. It takes 8 bytes for each slot.
    """

    _trees: Array
    # Enough about the graph to notice that another one, or its transpose, is being sampled.
    _graph: str = dataclasses.field(metadata={"static": True})


def prepare_weights(
    a: SparseTensor, weights: ArrayLike | None = None, *, on_error: OnBadWeight = "raise"
) -> PreparedWeights:
    """Prepares edge weights once, for `sample_neighbors` and `sample_layers` to draw by.

    A draw then takes time in the logarithm of the node's degree.

    The result serves only for `a`, and for matrices with the same slots. An edge of weight zero is
    never drawn. Small weights keep their precision down to 1e-50 times their row's largest.

    Args:
        a: The graph, best from `jsparse.prepare`.
        weights: One for each slot of `a`; by default, its values.
        on_error: If a weight is negative or not finite: "raise", under `jit` too, or "drop", which
            takes it for zero.

    Examples:
        >>> a = jsparse.prepare(jsparse.graph.from_edge_index([[1, 2], [0, 0]], [0.0, 0.5]))
        >>> weights, key = jsparse.graph.prepare_weights(a), jax.random.key(0)
        >>> print(jsparse.graph.sample_neighbors(key, a, [0], 2, weights=weights)[0])
        [[ 2 -1]]
    """
    require_choice(on_error, get_args(OnBadWeight), "on_error")
    a = as_adjacency(a)
    pattern, weights = pattern_alone(a), a.values if weights is None else weights
    with computed_at_once(pattern, weights):
        weights = as_dense(weights, "weights")
        require_real(weights, "weights")
        if weights.shape != (a.capacity,):
            raise ValueError(
                f"`weights` has shape {weights.shape}, but must be [{a.capacity}], with one weight "
                "for each slot of `a`. For a tensor's values, pass `.values`."
            )
        trees, bad_weight = _trees(pattern, lax.stop_gradient(weights))
        trees = guard(trees, bad_weight != 0, on_error, _describe_weight, bad_weight)
    return PreparedWeights(trees, _describe_graph(a))


@jax.jit
def _trees(a: SparseTensor, weights: Array) -> tuple[Array, Array]:
    """The trees; and a weight that is not allowed, or else zero."""
    weights = jnp.where(a.entry_mask(), weights.astype(working_dtype(weights.dtype)), 0)
    is_good = jnp.isfinite(weights) & (weights >= 0)
    compressed = _compress(a)
    trees = sum_trees(compressed, values_of(compressed, jnp.where(is_good, weights, 0)))
    return trees, jnp.where(is_good, 0, weights).sum(where=jnp.cumsum(~is_good) == 1)


def _describe_weight(weight: np.ndarray) -> str:
    return (
        f"`weights` holds {weight:.3g}, but weights must be finite and not negative. Use their "
        "absolute values, or on_error='drop' in prepare_weights never to draw such edges."
    )


def _describe_graph(a: SparseTensor) -> str:
    kind = "prepared" if is_known_sorted(a) else "transposed" if a.is_prepared else "plain"
    return f"a {kind} matrix of shape {a.shape} with {a.capacity} slots"


def rows_to_sample(a: SparseTensor, weights: PreparedWeights | ArrayLike | None) -> Rows:
    """Prepares what is not yet prepared, at once if it is concrete."""
    return Rows(_compressed(a), _checked_trees(a, weights), a.values)


def _checked_trees(a: SparseTensor, weights: PreparedWeights | ArrayLike | None) -> Array | None:
    if weights is None:
        return None
    if not isinstance(weights, PreparedWeights):
        _warn_if_traced(
            (a.indices, weights), "`weights` is an array", "jsparse.graph.prepare_weights"
        )
        return prepare_weights(a, weights)._trees
    if weights._graph != _describe_graph(a):
        raise ValueError(
            f"`weights` was prepared for {weights._graph}, but `a` is {_describe_graph(a)}. Call "
            "prepare_weights on the matrix that is sampled."
        )
    return weights._trees


def _compressed(a: SparseTensor) -> CompressedRows:
    if a.is_prepared:
        return a._compressed[0]
    _warn_if_traced(a.indices, "`a` is not prepared", "jsparse.prepare")
    with computed_at_once(a.indices):
        return _compress(pattern_alone(a))


@jax.jit
def _compress(a: SparseTensor) -> CompressedRows:
    return compressed_rows(pattern_of(a), *a.shape)


def _warn_if_traced(data: object, problem: str, remedy: str) -> None:
    if not is_concrete(data):
        warnings.warn(
            f"{problem}, so every sample takes time in the size of the whole graph. Call {remedy} "
            "once, and pass its result.",
            stacklevel=5,
        )
