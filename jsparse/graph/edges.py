"""Getting a graph in as a matrix, in which `a[target, source]` is the weight of an edge.

A tensor of NumPy arrays stays one, so thousands of small graphs never touch a device.
"""

import functools
from collections.abc import Sequence
from typing import Literal, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import AnyArray, ArrayLike, Scalar
from jsparse._core.capacity import fit
from jsparse._core.checks import as_size, as_sparse, require_choice, require_held, require_real
from jsparse._core.dtypes import accumulator_dtype, float_dtype, widened_dtype
from jsparse._core.failures import OnError, require_on_error
from jsparse._core.host import on_host, resized_rows, xp
from jsparse._core.indexing import PADDING, as_array, as_indices, is_concrete
from jsparse._core.known_patterns import keeps_patterns
from jsparse._core.round_sizes import at_round_sizes
from jsparse._core.tensor import SparseTensor
from jsparse.kernels.group.kernel import group
from jsparse.ops.embedding.segments import segment_max, segment_mean, segment_min, segment_sum
from jsparse.ops.linalg.adjacency import with_self_loops
from jsparse.ops.linalg.messages import Reduction
from jsparse.ops.tensor.slots import relocate


def as_adjacency(a: SparseTensor, name: str = "a") -> SparseTensor:
    if isinstance(a, Array | np.ndarray) and a.shape[:1] == (2,):
        raise TypeError(
            f"`{name}` must be a SparseTensor, but is an array of shape {a.shape}. If it is an "
            "edge_index, convert it with jsparse.graph.from_edge_index."
        )
    if (a := as_sparse(a, name)).ndim != 2:
        raise ValueError(
            f"`{name}` has shape {a.shape}, but a graph must be a matrix. Join several graphs with "
            "jsparse.graph.batch, or map over them with jax.vmap."
        )
    return a


def as_square_adjacency(a: SparseTensor, name: str = "a") -> SparseTensor:
    if (a := as_adjacency(a, name)).shape[0] != a.shape[1]:
        raise ValueError(
            f"`{name}` has shape {a.shape}, but must be square, with a row and a column for each "
            "node. Give it more room with jsparse.reset_shape."
        )
    return a


def from_edge_index(
    edge_index: ArrayLike,
    edge_weight: ArrayLike | None = None,
    *,
    num_nodes: int | Sequence[int] | None = None,
    on_host: bool = False,
) -> SparseTensor:
    """The matrix of a graph in PyG's form, such that `a @ x` sums the messages that a node gets.

    As in PyG, edge `k` carries a message from `edge_index[0, k]` to `edge_index[1, k]`. It becomes
    slot `k`, whose row is the target and whose column is the source; PyG calls this `adj_t`. So
    edge features keep their order, and repeated edges stay.

    Args:
        edge_index: `[2, edges]` integers. For a list of (source, target) pairs, pass
            `np.transpose(pairs)`. An edge with a negative end is padding.
        edge_weight: `[edges]`; by default, float32 ones.
        num_nodes: The number of nodes, or for a bipartite graph those of the sources and of the
            targets. By default, up to the last node that has an edge. It is needed under `jit`.
        on_host: Gives a tensor of NumPy arrays and starts no device, which suits `graph.batch`.

    Examples:
        >>> a = jsparse.graph.from_edge_index([[0, 1], [2, 2]])  # From 0 and from 1, to 2.
        >>> print(a @ jnp.array([1.0, 10.0, 100.0]))
        [ 0.  0. 11.]
    """
    is_known = is_concrete(edge_index)
    edges = as_array(edge_index, "edge_index", on_host=is_known)
    edges = as_indices(edges if edges.size else [[], []], "edge_index", on_host=is_known)
    if edges.ndim != 2 or len(edges) != 2:
        raise ValueError(
            f"`edge_index` has shape {edges.shape}, but must be [2, edges]: the sources, then the "
            "targets. For a list of (source, target) pairs, pass np.transpose(pairs)."
        )
    if edge_weight is None:
        edge_weight = np.ones(edges.shape[1], np.float32)
    if np.shape(edge_weight) != edges.shape[1:]:
        raise ValueError(
            f"`edge_weight` has shape {tuple(np.shape(edge_weight))}, but must be "
            f"[{edges.shape[1]}], with one number an edge. Keep edge features in an array of their "
            "own."
        )
    sizes = _sides(num_nodes, edges if is_known else None)
    pairs = edges[::-1].T.copy()
    return SparseTensor(pairs, edge_weight, sizes[::-1], on_host=on_host)


def _sides(num_nodes: int | Sequence[int] | None, edges: AnyArray | None) -> tuple[int, ...]:
    """The numbers of sources and of targets, which must hold the edges if those are known."""
    needed = [0, 0] if edges is None else [x + 1 for x in edges.max(axis=1, initial=-1).tolist()]
    if num_nodes is None:
        if edges is None:
            raise ValueError("`edge_index` is traced, so its nodes are unknown. Pass num_nodes.")
        return (max(needed),) * 2
    pair = num_nodes if isinstance(num_nodes, Sequence) else [num_nodes] * 2
    sizes = tuple(as_size(size, "num_nodes") for size in pair)
    if len(sizes) != 2:
        raise ValueError(f"`num_nodes` is {sizes}, but must be a number or (sources, targets).")
    for end, count, size in zip(("source", "target"), needed, sizes, strict=True):
        if count > size:
            raise ValueError(
                f"`edge_index` holds the {end} {count - 1}, but `num_nodes` is {num_nodes}, and "
                "nodes count from 0. Pass a larger num_nodes, or write padding as -1."
            )
    return sizes


def add_self_loops(a: SparseTensor, *, fill_value: Scalar = 1) -> SparseTensor:
    """Appends a slot for each node, with an edge of weight `fill_value` from it to itself.

    As in PyG, loops that are there already stay. To end with exactly one loop for each node, call
    `remove_self_loops` first.

    Examples:
        >>> jsparse.graph.add_self_loops(jsparse.graph.from_edge_index([[0], [1]]), fill_value=2)
        SparseTensor(float32[2, 2], capacity=3, {(1, 0): 1.0, (0, 0): 2.0, (1, 1): 2.0})
    """
    a = as_square_adjacency(a)
    fill = as_array(fill_value, "fill_value", on_host=is_concrete(fill_value))
    if fill.ndim:
        raise ValueError(f"`fill_value` has shape {fill.shape}, but must be a scalar.")
    require_held(fill, a.dtype, "fill_value")
    return _with_loops(a, fill)


@functools.partial(on_host, may_stay=True)
def _with_loops(a: SparseTensor, fill: Array) -> SparseTensor:
    values = xp.concatenate([a.values, xp.full(a.shape[0], fill.astype(a.dtype))])
    return SparseTensor._unchecked(with_self_loops(a).indices, values, a.shape)


def remove_self_loops(a: SparseTensor) -> SparseTensor:
    """Turns the edges from a node to itself into padding.

    The other edges keep their slots, so an array of edge features still lines up with them.

    Examples:
        >>> jsparse.graph.remove_self_loops(jsparse.graph.from_edge_index([[0, 0], [0, 1]]))
        SparseTensor(float32[2, 2], capacity=2, {(1, 0): 1.0})
    """
    return _without_loops(as_square_adjacency(a))


@functools.partial(on_host, may_stay=True)
@keeps_patterns
@jax.jit
def _without_loops(a: SparseTensor) -> SparseTensor:
    return relocate(a, a.indices, a.shape, a.indices[:, 0] != a.indices[:, 1])


@overload
def to_undirected(
    a: SparseTensor,
    *,
    reduce: Reduction = ...,
    return_order: Literal[False] = ...,
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> SparseTensor: ...
@overload
def to_undirected(
    a: SparseTensor,
    *,
    reduce: Reduction = ...,
    return_order: Literal[True],
    capacity: int | None = ...,
    on_error: OnError = ...,
) -> tuple[SparseTensor, AnyArray]: ...
def to_undirected(
    a: SparseTensor,
    *,
    reduce: Reduction = "max",
    return_order: bool = False,
    capacity: int | None = None,
    on_error: OnError = "raise",
) -> SparseTensor | tuple[SparseTensor, AnyArray]:
    """Joins two nodes by one edge in each direction, wherever `a` has any edge between them.

    The result is symmetric and sorted.

    Args:
        a: A square graph.
        reduce: How the weights of all slots between two nodes are combined. The default keeps
            weights of one as they are. "sum", which is PyG's default, gives `a + a.T`.
        return_order: Also returns `order`, with which `features[order]` gives the features of the
            new edges. For each new slot it holds the first slot of `a` with the same direction, or
            else the first with the opposite one. It is -1 for padding.
        capacity: The result's number of slots. By default it is exact, and under `jit` twice that
            of `a`.
        on_error: If the entries do not fit: "raise", "nan" or "drop"; see `with_capacity`.

    Examples:
        >>> jsparse.graph.to_undirected(jsparse.graph.from_edge_index([[0, 1, 1], [1, 0, 2]]))
        SparseTensor(float32[3, 3], capacity=4, {(0, 1): 1.0, (1, 0): 1.0, ...})
    """
    require_choice(reduce, get_args(Reduction), "reduce")
    require_on_error(on_error)
    a = as_square_adjacency(a)
    if reduce in ("max", "min"):
        require_real(a, "a")
    if capacity is None and all(isinstance(x, np.ndarray) for x in (a.indices, a.values)):
        result, order = _undirected_on_host(a, reduce)
    else:
        result, order, count = _undirected(a, reduce)
        result = fit(result, count, capacity, on_error)
        if return_order:
            order = _resized_order(order, result.capacity)
    return (result, order) if return_order else result


@on_host
def _resized_order(order: Array, capacity: int) -> Array:
    return resized_rows(order, capacity, PADDING)


@at_round_sizes("entries", any_shape=True)
@keeps_patterns
@jax.jit(static_argnames="reduce")
def _undirected(a: SparseTensor, reduce: Reduction) -> tuple[SparseTensor, Array, Array]:
    groups = group(jnp.concatenate([a.indices, a.indices[:, ::-1]]), a.shape)
    firsts = groups.first_slots()
    combine = {"max": segment_max, "min": segment_min, "mean": segment_mean, "sum": segment_sum}
    values = combine[reduce](jnp.tile(a.values, 2), groups.numbers_by_slot(), len(firsts))
    values = jnp.where(firsts >= 0, values, jnp.zeros_like(values))
    order = jnp.where(firsts < a.capacity, firsts, firsts - a.capacity)
    return SparseTensor._unchecked(groups.distinct_keys(), values, a.shape), order, groups.size


def _undirected_on_host(a: SparseTensor, reduce: Reduction) -> tuple[SparseTensor, AnyArray]:
    slots = np.flatnonzero(a.entry_mask()).astype(np.int32)
    indices = np.concatenate([a.indices[slots], a.indices[slots, ::-1]])
    order = np.lexsort(indices.T[::-1])
    indices, slots = indices[order], np.tile(slots, 2)[order]
    starts = np.flatnonzero(np.diff(indices, axis=0, prepend=PADDING).any(axis=1))
    dtype = {"sum": widened_dtype(a.dtype), "mean": float_dtype(a.dtype)}.get(reduce, a.dtype)
    combine = {"max": np.maximum, "min": np.minimum}.get(reduce, np.add)
    values = combine.reduceat(a.values[slots].astype(accumulator_dtype(dtype)), starts)
    if reduce == "mean":
        values = values / np.diff(starts, append=len(slots))
    return SparseTensor._unchecked(indices[starts], values.astype(dtype), a.shape), slots[starts]
