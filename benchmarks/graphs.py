"""Neighbour sampling against pyg-lib, and batches of small graphs against PyG.

The graph that is sampled is given by --graph. Each call has other seeds, or other small graphs.

The work is `sample_layers`: the distinct nodes, and the relabelled edges with their slots. pyg-
lib's is its compiled call alone, which uses one thread. Random samples cannot be equal, so each is
checked against the graph. jsparse draws more edges, since its second hop draws for the seeds again.

Two generated graphs have ten copies of each edge. One has ten copies of the nodes, and so the same
degrees. The other has ten times the degrees, so more fanouts are filled and its sample is larger.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse
import torch
import torch_geometric

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import read_graph
from benchmarks.results import Row, print_table
from benchmarks.timing import race, require_equal

SEEDS, FANOUTS, NUM_BATCHES = 1024, (15, 10), 64
SMALL_GRAPHS, BATCH_SIZE = 4000, 32

Matrix = scipy.sparse.csr_array


def in_turn(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """Each call takes the next item of each argument."""
    cycle = itertools.cycle(zip(*arguments, strict=True))
    return lambda: function(*next(cycle))


def draw_seeds(graph: Matrix) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.choice(graph.shape[0], SEEDS, replace=False) for _ in range(NUM_BATCHES)]


def with_jsparse(graph: Matrix, by_weight: bool = False) -> Callable[[], Any]:
    a = jsparse.prepare(jsparse.SparseTensor.from_scipy(graph))
    weights = jsparse.graph.prepare_weights(a) if by_weight else None
    jitted = jax.jit(functools.partial(jsparse.graph.sample_layers, fanouts=FANOUTS))
    keys = list(jax.random.split(jax.random.key(0), NUM_BATCHES))
    seeds = jax.device_put(draw_seeds(graph))
    return in_turn(lambda key, nodes: jitted(key, a, nodes, weights=weights), keys, seeds)


def with_pyg_lib(graph: Matrix, dtype: torch.dtype, by_weight: bool = False) -> Callable[[], Any]:
    """The compiled call alone, without the Python of a NeighborLoader around it."""
    offsets, columns = (torch.tensor(x, dtype=dtype) for x in (graph.indptr, graph.indices))
    weights = torch.tensor(graph.data) if by_weight else None
    sample = functools.partial(
        torch.ops.pyg.neighbor_sample, offsets, columns, num_neighbors=FANOUTS, edge_weight=weights
    )
    return in_turn(sample, [torch.tensor(x, dtype=dtype) for x in draw_seeds(graph)])


def require_alike(graph: Matrix, ours: Any, theirs: Any) -> None:
    """Random samples differ, but each must have the graph's edges, and as many for each seed."""
    edges = np.stack(graph.tocoo().coords, axis=1)
    for layer, slots in zip(ours.adjacencies, map(np.asarray, ours.slots), strict=True):
        ends = np.asarray(ours.nodes)[layer.indices][slots >= 0]
        require_equal({"the graph": edges[slots[slots >= 0]], "jsparse": ends}, 0)
    rows, columns, nodes, slots = (x.numpy() for x in theirs[:4])
    require_equal({"the graph": edges[slots].T, "pyg-lib": nodes[np.stack([rows, columns])]}, 0)
    degrees = ours.adjacencies[-1].entry_mask().reshape(SEEDS, -1).sum(axis=1)
    require_equal({"jsparse": degrees, "pyg-lib": np.bincount(rows, minlength=SEEDS)[:SEEDS]}, 0)


def describe(sample: Any) -> str:
    edges = sum(int(layer.count_entries()) for layer in sample.adjacencies)
    return f"{int((sample.nodes >= 0).sum()):,} nodes and {edges:,} edges"


def enlarged(graph: Matrix, nodes_grow: bool, factor: int = 10) -> scipy.sparse.coo_array:
    """With `factor` copies of each edge: of as many copies of the nodes, or from random sources."""
    rng, size = np.random.default_rng(0), graph.shape[0]
    rows, columns = (np.tile(ids, factor) for ids in graph.tocoo().coords)
    if nodes_grow:
        rows = rows + size * np.arange(factor, dtype=np.int32).repeat(graph.nnz)
        columns, size = columns + size * rng.integers(0, factor, len(rows), np.int32), size * factor
    else:
        columns = rng.permutation(columns)
    # Not CSR, which would sum the duplicates.
    return scipy.sparse.coo_array((np.ones(len(rows), np.float32), (rows, columns)), (size, size))


def sampling_rows(graph: Matrix, only: str) -> Iterator[Row]:
    for work, by_weight in (("uniform", False), ("by weight", True)):
        if only in work:
            samplers = {"jsparse": with_jsparse(graph, by_weight)}
            samplers["pyg-lib"] = with_pyg_lib(graph, torch.int64, by_weight)
            if not by_weight:  # Its weighted sampler takes only 64-bit ids.
                samplers["pyg-lib 32-bit"] = with_pyg_lib(graph, torch.int32)
            ours, *others = (run() for run in samplers.values())
            for theirs in others:
                require_alike(graph, ours, theirs)
            yield Row(work, race(samplers), note=describe(ours))
    for grown, nodes_grow in (("nodes", True), ("degrees", False)):
        if only in (work := f"uniform, ten times the edges and {grown}"):
            larger = with_jsparse(enlarged(graph, nodes_grow))
            seconds = race({"jsparse": larger, "the given graph": with_jsparse(graph)})
            yield Row(work, seconds, note=describe(larger()), is_cost=True)


def make_molecule(rng: np.random.Generator) -> torch_geometric.data.Data:
    """20 to 40 nodes with 16 features, and about twice as many edges with 4."""
    size = int(rng.integers(20, 41))
    bonds = rng.integers(0, size, (2, size + 2))
    return torch_geometric.data.Data(
        x=torch.tensor(rng.random((size, 16), np.float32)),
        edge_index=torch.tensor(np.hstack([bonds, bonds[::-1]])),
        edge_attr=torch.tensor(rng.random((2 * bonds.shape[1], 4), np.float32)),
        y=torch.tensor(rng.random(1, np.float32)),
    )


def as_graph(data: torch_geometric.data.Data) -> jsparse.graph.Graph:
    a = jsparse.graph.from_edge_index(data.edge_index, num_nodes=data.num_nodes, on_host=True)
    return jsparse.graph.Graph(a, data.x.numpy(), data.edge_attr.numpy(), data.y.numpy())


def require_same_batch(ours: jsparse.graph.GraphBatch, theirs: torch_geometric.data.Batch) -> None:
    for padded, exact in (
        (ours.adjacency.indices[:, ::-1], theirs.edge_index.T),
        (ours.nodes, theirs.x),
        (ours.edges, theirs.edge_attr),
        (ours.globals.ravel(), theirs.y),
        (ours.node_graph, theirs.batch),
    ):
        require_equal({"jsparse": padded[: len(exact)], "PyG": exact}, 0)


def count_compilations(epoch: Iterator[jsparse.graph.GraphBatch]) -> int:
    traces = []

    @jax.jit
    def step(batch: jsparse.graph.GraphBatch) -> jax.Array:
        traces.append(batch.adjacency.shape)
        return jsparse.segment_sum(batch.adjacency @ batch.nodes, batch.node_graph, BATCH_SIZE)

    for batch in epoch:
        step(batch)
    return len(traces)


def batching_rows(only: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    molecules = [make_molecule(rng) for _ in range(SMALL_GRAPHS)]
    graphs = list(map(as_graph, molecules))
    picks = rng.permutation(SMALL_GRAPHS).reshape(-1, BATCH_SIZE)
    epoch = jsparse.graph.batches([graphs[i] for i in picks.ravel()], BATCH_SIZE)
    ways = {
        "batch": (jsparse.graph.batch, [[graphs[i] for i in x] for x in picks]),
        "batches": (epoch.__getitem__, range(len(epoch))),
    }
    join = torch_geometric.data.Batch.from_data_list
    for name, (make, arguments) in ways.items():
        if only in (work := f"{BATCH_SIZE} graphs of about 30 nodes, from `graph.{name}`"):
            theirs = in_turn(join, [[molecules[i] for i in x] for x in picks])
            batchers = {"jsparse": in_turn(make, arguments), "PyG": theirs}
            require_same_batch(*(run() for run in batchers.values()))
            count = count_compilations(map(make, arguments))
            yield Row(work, race(batchers), note=f"{count} compilation(s) in {len(picks)} batches")


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    if args.graph is None or not torch_geometric.typing.WITH_PYG_LIB:
        print("\nNeighbour sampling is left out, since it needs --graph and pyg-lib.")
    else:
        graph = abs(read_graph(np.random.default_rng(0), args.graph)).T.tocsr()
        title = f"Neighbour sampling: {SEEDS:,} seeds, fanouts {FANOUTS}"
        print_table(title, sampling_rows(graph, args.only))
    print_table("Batches of graphs", batching_rows(args.only))
