"""Neighbour sampling in fixed shapes, for one hop and for the layers of a network."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse._core.aliases import ArrayLike
from jsparse._core.checks import as_ids, as_size
from jsparse._core.dimensions import as_lengths, as_shape
from jsparse._core.failures import OnError, guard, require_on_error
from jsparse._core.implementation import Implementation, use_implementation
from jsparse._core.indexing import PADDING, in_range
from jsparse._core.mesh import whole
from jsparse._core.tensor import SparseTensor
from jsparse.graph.edges import as_adjacency, as_square_adjacency
from jsparse.graph.weights import PreparedWeights, rows_to_sample
from jsparse.kernels.neighbors.draw import Rows, draw_entries
from jsparse.kernels.neighbors.number import number_nodes

_NUM_NODES = "the graph's number of nodes"


def sample_neighbors(
    key: Array,
    a: SparseTensor,
    nodes: ArrayLike,
    fanout: int,
    *,
    weights: PreparedWeights | ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, Array]:
    """Draws up to `fanout` entries of each node's row, without replacement.

    These are the edges along which the node receives messages. A repeated edge can be drawn once
    for each of its slots, and a node that is given twice gets two independent samples. If `a` and
    `weights` are prepared, the time depends on the size of the result, and not on that of the graph
    or of a row.

    Args:
        key: A random key.
        a: The graph, best from `jsparse.prepare`. It need not be square.
        nodes: Rows of `a`, in any shape. A negative one is padding. A too-large one raises, or is
            padding if it is traced.
        fanout: The most neighbours of a node, which is static.
        weights: From `prepare_weights`. Each draw then picks among the remaining edges in
            proportion to their weights. An array, with one weight a slot, is prepared on every
            call. By default all edges are equally likely, whatever their values.
        implementation: Forces the "xla" or the "native" kernels.

    Returns:
        `neighbors`, the columns of the drawn entries, and `slots`, their places in `a.values`. Both
        are `[*nodes.shape, fanout]`, and each row ends in -1 if the node has too few edges. Which
        edges a row holds is random, but their order need not be.

    Examples:
        >>> a = jsparse.prepare(jsparse.graph.from_edge_index([[1, 2, 0], [0, 0, 2]]))
        >>> neighbors, slots = jsparse.graph.sample_neighbors(jax.random.key(0), a, [2, 0, 1], 2)
        >>> neighbors.tolist(), slots.tolist()
        ([[0, -1], [1, 2], [-1, -1]], [[2, -1], [0, 1], [-1, -1]])
    """
    a, fanout = as_adjacency(a), _as_fanout(fanout, "fanout")
    nodes = as_ids(nodes, a.shape[0], "nodes", _NUM_NODES)
    with use_implementation(implementation):
        return _one_hop(key, rows_to_sample(a, weights)._replace(values=None), nodes, fanout)


def _as_fanout(fanout: int, name: str) -> int:
    if isinstance(fanout, int | np.integer) and fanout < 0:
        raise ValueError(
            f"`{name}` has the value {fanout}, but a fanout sets a shape, so it cannot be "
            "negative. For all neighbours pass the largest degree, or use the whole graph."
        )
    return as_size(fanout, name)


@jax.jit(static_argnames="fanout")
def _one_hop(key: Array, graph: Rows, nodes: Array, fanout: int) -> tuple[Array, Array]:
    seed, shape = jax.random.bits(key, (2,), np.uint32), (*nodes.shape, fanout)
    neighbors, slots, _ = draw_entries(graph, nodes.ravel(), seed, fanout)
    return neighbors.reshape(shape), slots.reshape(shape)


class SampledLayers(NamedTuple):
    """The nodes and the edges that `sample_layers` has drawn, with one matrix for each layer."""

    nodes: Array
    """The seeds as they were given, and then each other node that was reached, once. The nodes of
    each hop are followed by padding, which is -1."""
    adjacencies: tuple[SparseTensor, ...]
    """A matrix for each layer, in the order in which they are applied. Row and column `i` stand
    for `nodes[i]`. The first has a column for all `nodes`, each further one has a column for each
    row of the one before it, and the last has a row for each seed. The values are the graph's."""
    slots: tuple[Array, ...]
    """For each slot of each matrix, the graph's slot that it came from, or -1."""


def sample_layers(
    key: Array,
    a: SparseTensor,
    nodes: ArrayLike,
    fanouts: Sequence[int],
    *,
    weights: PreparedWeights | ArrayLike | None = None,
    capacities: Sequence[int] | None = None,
    on_error: OnError = "raise",
    implementation: Implementation | None = None,
) -> SampledLayers:
    """Samples the edges that a network of several layers needs for some nodes, as in GraphSAGE.

    Each hop draws afresh, as `sample_neighbors` does, for the seeds and for all nodes that the
    earlier hops have reached. The shapes do not depend on what is drawn, in `jit` or outside it.

    Args:
        key: A random key.
        a: A square graph, best from `jsparse.prepare`.
        nodes: A vector of the *seeds*, the nodes whose results are wanted. They may be repeated,
            and a negative one is padding.
        fanouts: The most neighbours of a node in each hop, from the seeds outwards, as in PyG. So
            the first fanout belongs to the network's last layer.
        weights: See `sample_neighbors`.
        capacities: For each hop, how many new nodes the result has room for. By default there is
            room for any sample. Smaller numbers make the layers cheaper.
        on_error: If a hop's nodes do not fit: "raise", under `jit` too; "nan", which makes the
            matrices' values NaN; or "drop", which leaves out the last nodes and their edges.
        implementation: Forces the "xla" or the "native" kernels.

    Examples:
        >>> path = jsparse.prepare(jsparse.graph.from_edge_index([[3, 2, 1], [2, 1, 0]]))
        >>> sample = jsparse.graph.sample_layers(jax.random.key(0), path, [1], [1, 1])
        >>> print(sample.nodes, *sample.adjacencies, sep="\\n")
        [ 1  2  3 -1]
        SparseTensor(float32[2, 4], capacity=2, {(0, 1): 1.0, (1, 2): 1.0})
        SparseTensor(float32[1, 2], capacity=1, {(0, 1): 1.0})
    """
    require_on_error(on_error)
    a = as_square_adjacency(a)
    nodes = as_ids(nodes, a.shape[0], "nodes", _NUM_NODES)
    if nodes.ndim != 1:
        raise ValueError(f"`nodes` has shape {nodes.shape}, but must be a vector. Use ravel().")
    fanouts = tuple(_as_fanout(x, "fanouts") for x in as_lengths(fanouts, "fanouts"))
    rooms, bounds = _rooms(len(nodes), a.shape[0], fanouts, capacities)
    with use_implementation(implementation):
        sample, counts = _hops(key, rows_to_sample(a, weights), nodes, fanouts, rooms, bounds)
    if any(room < bound for room, bound in zip(rooms, bounds, strict=True)):
        failed = (counts > np.array(rooms, np.int32)).any()
        sample = guard(sample, failed, on_error, functools.partial(_overflow, rooms), counts)
    return sample


def _rooms(
    num_seeds: int, num_nodes: int, fanouts: Sequence[int], capacities: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each hop, its places for added nodes, and the most nodes that it can add."""
    asked = None if capacities is None else as_shape(capacities, "capacities")
    if asked is not None and len(asked) != len(fanouts):
        raise ValueError(
            f"`capacities` is {asked}, but must have a number for each of the {len(fanouts)} hops."
        )
    rooms: list[int] = []
    bounds: list[int] = []
    for hop, fanout in enumerate(fanouts):
        bounds.append(min((num_seeds + sum(rooms)) * fanout, num_nodes))
        rooms.append(bounds[-1] if asked is None else asked[hop])
    return tuple(rooms), tuple(bounds)


def _overflow(rooms: tuple[int, ...], counts: np.ndarray) -> str:
    hop = int(np.argmax(counts > rooms))
    return (
        f"Hop {hop + 1} adds {counts[hop]} nodes, but `capacities` is {rooms}. Give that hop "
        f"{counts[hop]} or more, or leave `capacities` out."
    )


@jax.jit(static_argnames=("fanouts", "rooms", "bounds"))
def _hops(
    key: Array,
    graph: Rows,
    nodes: Array,
    fanouts: tuple[int, ...],
    rooms: tuple[int, ...],
    bounds: tuple[int, ...],
) -> tuple[SampledLayers, Array]:
    """The sample, and the number of nodes that each hop would add."""
    num_nodes = len(graph.compressed.offsets) - 1
    nodes = jnp.where(in_range(nodes, num_nodes), nodes, PADDING)
    nodes = whole(nodes.astype(graph.compressed.sources.dtype))
    seeds = jax.random.bits(key, (len(fanouts), 2), np.uint32)
    adjacencies, all_slots, counts = [], [], []
    for seed, fanout, room, bound in zip(seeds, fanouts, rooms, bounds, strict=True):
        neighbors, *per_edge = draw_entries(graph, nodes, seed, fanout)
        indices, added, count = number_nodes(nodes, neighbors, num_nodes, room)
        shape, (slots, values) = (len(nodes), len(nodes) + room), jax.tree.map(jnp.ravel, per_edge)
        if room < bound:
            fits = indices[:, 1] < shape[1]
            indices = jnp.where(fits[:, None], indices, PADDING)
            slots = jnp.where(fits, slots, PADDING)
        adjacencies.append(SparseTensor._unchecked(indices, values, shape))
        all_slots.append(slots)
        counts.append(count)
        nodes = jnp.concatenate([nodes, added])
    sample = SampledLayers(nodes, tuple(adjacencies[::-1]), tuple(all_slots[::-1]))
    return sample, jnp.array(counts, np.int32)
