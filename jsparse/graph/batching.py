"""Joins small graphs into one of a fixed size, and splits it again. All of it runs on the host."""

import itertools
import reprlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np
from jax.tree_util import KeyPath

from jsparse._core.aliases import AnyArray, PyTree, Shape, TreeDef
from jsparse._core.checks import as_size
from jsparse._core.dimensions import power_of_two
from jsparse._core.indexing import PADDING, all_in_range
from jsparse._core.tensor import SparseTensor
from jsparse.graph.edges import as_square_adjacency
from jsparse.io.host import host_array, host_tensor, refuse_rounded_integers, require_concrete
from jsparse.io.padding import is_field, is_tensor, with_padding_rows

# The numbers of nodes and of edges: one pair, or several to choose from.
Sizes = tuple[int, int] | Sequence[tuple[int, int]]


class Graph(NamedTuple):
    """One graph with its features, as `batch` and `batches` take it.

    Each kind of feature is an array, or dicts and tuples of arrays, or None.

    Examples:
        >>> edges = jsparse.graph.from_edge_index([[0, 1], [1, 2]], on_host=True)
        >>> path = jsparse.graph.Graph(edges, nodes=jnp.ones((3, 8)), globals={"label": 1})
        >>> jsparse.graph.batch([path, path]).globals["label"].tolist()
        [1, 1]
    """

    adjacency: SparseTensor
    """A square matrix, such as that of `from_edge_index`, or a sparse array of SciPy's."""
    nodes: PyTree = None
    """Arrays with a row for each node."""
    edges: PyTree = None
    """Arrays with a row for each slot of `adjacency`."""
    globals: PyTree = None
    """Arrays or numbers that describe the whole graph, such as its label."""


class GraphBatch(NamedTuple):
    """Several graphs joined into one, as `batch` returns them.

    It is a pytree of NumPy arrays, which can go straight into a jitted step. Padding comes last. A
    padding row of features holds -1 if they are signed integers, and otherwise zeros.
    """

    adjacency: SparseTensor
    """The block-diagonal matrix. A padding node has no edges."""
    nodes: PyTree
    """The graphs' node features, end to end."""
    edges: PyTree
    """The graphs' edge features, with a row for each slot of `adjacency`."""
    globals: PyTree
    """The graphs' own features, stacked."""
    node_graph: AnyArray
    """Each node's graph, or -1 for padding: the ids for `jsparse.segment_sum` and its like."""
    mask: AnyArray
    """`[batch_size]` booleans: true for a graph, false for padding."""


def batch(
    graphs: Iterable[Graph], batch_size: int | None = None, *, sizes: Sizes | None = None
) -> GraphBatch:
    """Joins graphs into one that has no edges between them, and pads it.

    Nodes and edges keep their order. Padding slots of the graphs themselves are left out.

    Args:
        graphs: One or more `Graph`s, whose features all have the same structure.
        batch_size: The number of graphs to pad to. By default, the number that is given.
        sizes: The `(nodes, edges)` to pad to, or a list of such pairs, of which the smallest that
            fits is used. It is an error if none fits. By default both numbers are rounded up to a
            power of two.

    Examples:
        >>> pair = jsparse.graph.Graph(jsparse.graph.from_edge_index([[0], [1]]), [0.5, 2.0])
        >>> both = jsparse.graph.batch([pair, pair], sizes=(5, 3))
        >>> both.adjacency
        SparseTensor(float32[5, 5], capacity=3, {(1, 0): 1.0, (3, 2): 1.0})
        >>> print(both.node_graph, jsparse.segment_sum(both.nodes, both.node_graph, len(both.mask)))
        [ 0  0  1  1 -1] [2.5 2.5]
    """
    graphs = [as_graph(graph, number) for number, graph in enumerate(graphs)]
    if not graphs:
        raise ValueError("`graphs` is empty, so the shapes of its features are unknown.")
    batch_size = len(graphs) if batch_size is None else as_size(batch_size, "batch_size")
    if len(graphs) > batch_size:
        raise ValueError(f"There are {len(graphs)} graphs, but `batch_size` is {batch_size}.")
    return join(graphs, range(len(graphs)), batch_size, None if sizes is None else as_sizes(sizes))


def as_graph(graph: Graph, number: int) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"`graphs[{number}]` must be a jsparse.graph.Graph, but is a {type(graph).__name__}. "
            "Make one as Graph(adjacency, nodes, edges, globals), in which the features may be "
            "left out, and the adjacency may come from jsparse.graph.from_edge_index."
        )
    if type(a := graph.adjacency) is SparseTensor:  # The usual case must be quick.
        values, shape = a.values, a.dense_shape
        is_on_host = type(values) is type(a._index_leaf) is np.ndarray
        if is_on_host and values.ndim == 1 and len(shape) == 2 and shape[0] == shape[1]:
            return graph
    name = f"graphs[{number}].adjacency"
    a = SparseTensor.from_scipy(a, on_host=True) if hasattr(a, "tocoo") else a
    a = as_square_adjacency(a, name)
    require_concrete(name, a.indices, a.values)
    on_host = SparseTensor._unchecked(np.asarray(a.indices), np.asarray(a.values), a.shape)
    return graph._replace(adjacency=on_host)


def as_sizes(sizes: Sizes) -> list[tuple[int, int]]:
    """The pairs, smallest first."""
    pairs = np.array(sizes, object, ndmin=2)
    if pairs.shape[1:] != (2,) or not pairs.size:
        raise ValueError(f"`sizes` is {sizes!r}, but must be (nodes, edges) or a list of such.")
    return sorted(((as_size(n, "sizes"), as_size(e, "sizes")) for n, e in pairs), key=sum)


def refuse_sizes(sizes: Sizes, needed: tuple[int, int], numbers: Sequence[int]) -> NoReturn:
    raise ValueError(
        f"The graphs {reprlib.repr(list(numbers))} have {needed[0]} nodes and {needed[1]} edges in "
        f"all, which none of the `sizes` {sizes} holds. Add the size {needed} or a larger one, or "
        "put fewer graphs in a batch."
    )


def join(
    graphs: Sequence[Graph],
    numbers: Sequence[int],
    batch_size: int,
    sizes: Sequence[tuple[int, int]] | None,
) -> GraphBatch:
    """The batch of results of `as_graph`, which errors call by their `numbers`."""
    matrices, nodes, edges, wholes = zip(*graphs, strict=True)
    node_counts, weights = [a.dense_shape[0] for a in matrices], [a.values for a in matrices]
    slot_counts = list(map(len, weights))
    indices, kept = _block_diagonal(matrices, np.array(node_counts), slot_counts)
    needed = sum(node_counts), len(indices)
    sizes = sizes or [(power_of_two(needed[0]), power_of_two(needed[1]))]
    fitting = [size for size in sizes if needed[0] <= size[0] and needed[1] <= size[1]]
    if not fitting:
        refuse_sizes(sizes, needed, numbers)
    num_nodes, num_edges = fitting[0]
    values = _joined(weights, "adjacency.values", numbers, slot_counts)
    indices, values = (with_padding_rows(x, num_edges) for x in (indices, values[kept]))
    values[needed[1] :] = 0
    node_graph = np.arange(len(graphs), dtype=np.int32).repeat(node_counts)
    return GraphBatch(
        host_tensor(indices, values, (num_nodes, num_nodes), "adjacency"),
        _features(nodes, "nodes", numbers, node_counts, num_nodes),
        _features(edges, "edges", numbers, slot_counts, num_edges, kept),
        _features(wholes, "globals", numbers, None, batch_size),
        with_padding_rows(node_graph, num_nodes),
        np.arange(batch_size) < len(graphs),
    )


def _block_diagonal(
    matrices: Sequence[SparseTensor], node_counts: np.ndarray, slot_counts: list[int]
) -> tuple[np.ndarray, np.ndarray | slice]:
    """The entries' coordinates, and which of all the slots are entries."""
    own = np.concatenate([a._index_leaf for a in matrices]).ravel()
    repeats = 2 * np.array(slot_counts)
    is_inside = (own >= 0) & (own < node_counts.repeat(repeats))
    indices = (own + (node_counts.cumsum() - node_counts).repeat(repeats)).reshape(-1, 2)
    kept = slice(None) if is_inside.all() else is_inside[::2] & is_inside[1::2]
    return indices[kept], kept


def _features(
    trees: Sequence[PyTree],
    field: str,
    numbers: Sequence[int],
    lengths: list[int] | None,
    size: int,
    kept: np.ndarray | slice = slice(None),
) -> PyTree:
    """One field of all graphs, with `size` rows. Without `lengths`, each graph gives one row."""
    structure: TreeDef
    leaves, structure = jax.tree.flatten_with_path(trees[0], _is_feature)
    try:
        by_graph = list(map(structure.flatten_up_to, trees))
    except ValueError as error:
        raise ValueError(
            f"The `{field}` of all graphs must have the structure of those of "
            f"graphs[{numbers[0]}]. {error}"
        ) from None
    joined = (
        _joined(parts, field + jax.tree_util.keystr(path), numbers, lengths)
        for (path, _), parts in zip(leaves, zip(*by_graph, strict=True), strict=True)
    )
    return structure.unflatten([with_padding_rows(x[kept], size) for x in joined])


def _is_feature(x: object) -> bool:
    return x is not None and is_field(x)


def _joined(
    parts: Sequence[PyTree], name: str, numbers: Sequence[int], lengths: list[int] | None
) -> np.ndarray:
    """The arrays end to end, or stacked if they have no `lengths`."""
    if set(map(type, parts)) != {np.ndarray}:
        parts = [_as_feature(x, f"graphs[{i}].{name}") for x, i in zip(parts, numbers, strict=True)]
    if lengths is None:
        parts, lengths = [x[None] for x in parts], [1] * len(parts)
    # An empty list has neither the shape nor the dtype of the others.
    filled = list(itertools.compress(parts, lengths)) or parts[:1]
    row = filled[0].shape[1:]
    shapes, expected = [x.shape for x in parts], [(length, *row) for length in lengths]
    if shapes != expected:
        for shape, wanted, number in zip(shapes, expected, numbers, strict=True):
            if shape != wanted and not (shape == wanted[:1] == (0,)):
                raise ValueError(_describe_misfit(name, number, shape, wanted))
    joined = np.concatenate(filled)
    refuse_rounded_integers(filled, joined, name)
    return host_array(joined, name)


def _as_feature(x: PyTree, name: str) -> np.ndarray:
    if x is None or is_tensor(x):
        raise TypeError(
            f"`{name}` must be a dense array, but is {'None' if x is None else 'sparse'}. All "
            "graphs need the same features, and jsparse.to_dense converts a sparse one."
        )
    require_concrete(name, x)
    return np.asanyarray(x)


def _describe_misfit(name: str, number: int, shape: Shape, expected: Shape) -> str:
    if name.startswith("globals"):
        shape, expected, rule = shape[1:], expected[1:], "the same shape in every graph"
    else:
        owner = "node" if name.startswith("nodes") else "slot"
        rule = f"a row for each {owner} of its adjacency, and rows of one shape in every graph"
    return f"`graphs[{number}].{name}` has shape {shape}, but must have {expected}: {rule}."


def unbatch(batch: GraphBatch) -> list[Graph]:
    """The graphs of a batch, without any padding, as NumPy arrays.

    To split a model's results by graph, put them in the batch first, with `batch._replace`.

    Examples:
        >>> pair = jsparse.graph.Graph(jsparse.graph.from_edge_index([[0], [1]]), [0.5, 2.0])
        >>> both = jsparse.graph.batch([pair, pair], sizes=(5, 3))
        >>> results = both._replace(nodes=both.adjacency @ both.nodes)
        >>> [graph.nodes.tolist() for graph in jsparse.graph.unbatch(results)]
        [[0.0, 0.5], [0.0, 0.5]]
    """
    if not isinstance(batch, GraphBatch):
        raise TypeError(f"`batch` must be a GraphBatch, but is a {type(batch).__name__}.")
    require_concrete("batch", *jax.tree.leaves(batch))
    a = as_square_adjacency(batch.adjacency, "batch.adjacency")
    indices, values, node_graph, mask = map(np.asarray, (a.indices, a.values, *batch[-2:]))
    nodes = _on_host(batch.nodes, "nodes", len(node_graph))
    edges = _on_host(batch.edges, "edges", a.capacity)
    wholes = _on_host(batch.globals, "globals", len(mask))

    slots = np.flatnonzero(all_in_range(indices, a.shape))
    owners, of_sources = node_graph[indices[slots]].T
    if (is_across := owners != of_sources).any():
        raise ValueError(
            f"`batch.adjacency` has an entry at {indices[slots[is_across][0]].tolist()}, which "
            "joins two graphs. Take such edges out with jsparse.retain."
        )
    order = np.argsort(owners, kind="stable")
    graph_numbers = np.arange(len(mask) + 1)
    slot_starts = np.searchsorted(owners[order], graph_numbers)
    node_starts = np.searchsorted(node_graph[node_graph != PADDING], graph_numbers)

    def take(tree: PyTree, rows: np.ndarray | slice | int) -> PyTree:
        return jax.tree.map(lambda x: x[rows], tree)

    graphs = []
    for i in np.flatnonzero(mask).tolist():
        start, end = node_starts[i : i + 2].tolist()
        own = slots[order[slot_starts[i] : slot_starts[i + 1]]]
        matrix = SparseTensor._unchecked(indices[own] - start, values[own], (end - start,) * 2)
        graphs.append(
            Graph(matrix, take(nodes, slice(start, end)), take(edges, own), take(wholes, i))
        )
    return graphs


def _on_host(features: PyTree, field: str, length: int) -> PyTree:
    def checked(path: KeyPath, leaf: PyTree) -> np.ndarray:
        name = f"batch.{field}{jax.tree_util.keystr(path)}"
        if (array := _as_feature(leaf, name)).shape[:1] != (length,):
            raise ValueError(
                f"`{name}` has shape {array.shape}, but must have {length} rows, padding included."
            )
        return array

    return jax.tree.map_with_path(checked, features, is_leaf=_is_feature)
