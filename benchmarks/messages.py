"""Max aggregation and an attention layer, forward and backward, against PyG and `jax.ops`.

The graph is given by --graph; the features are random. Each contender returns its result, and its
gradients for one given cotangent.

The attention layer is all of `GATConv`: its dense product, scores, softmax, sum and bias, with the
gradients of its input and of every parameter. PyG is timed on each form of the graph that it takes.
`jax.ops` is the same work written with `segment_max` and `segment_sum`, on sorted edges. The memory
is the rise of the process's resident size during one call. It includes the results, and may miss
pages that the allocator still held. A turn has at least three calls, as in a training loop, since
our first call after another contender's can take twice as long.
"""

import ctypes
import functools
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse
import torch
import torch_geometric
from torch_geometric.nn import GATConv, SimpleConv

import jsparse
from benchmarks.arguments import parse_arguments
from benchmarks.inputs import read_graph
from benchmarks.matmul import Matrix, compiled, dense_operand, prepared
from benchmarks.peers import torch_csr
from benchmarks.results import Row, print_table
from benchmarks.timing import Contenders, race, require_equal

WIDTH, HEADS, SLOPE = 64, 8, 0.2


def with_jax(layer: Callable[..., Any], graph: Matrix, cotangent: Any, *inputs: Any) -> Any:
    def run(a: jsparse.SparseTensor, cotangent: Any, *inputs: Any) -> Any:
        out, pullback = jax.vjp(functools.partial(layer, a), *inputs)
        return out, *pullback(cotangent)

    return compiled(run, prepared(graph), cotangent, *inputs)


def with_pyg(layer: Any, graph: Matrix, cotangent: Any, x: Any, *weights: Any) -> Contenders:
    """The layer on each form of the graph that PyG takes. Any of them may be the fastest."""
    x, cotangent = torch.tensor(x, requires_grad=True), torch.tensor(cotangent)

    def run(adjacency: Any) -> Any:
        out = layer(x, adjacency)
        return out.detach(), *torch.autograd.grad(out, (x, *weights), cotangent)

    targets, sources = (torch.tensor(ids, dtype=torch.int64) for ids in graph.tocoo().coords)
    edges = torch.stack([sources, targets])
    forms = {
        "PyG CSR": torch_geometric.utils.to_torch_csr_tensor(edges.flip(0), size=graph.shape),
        "PyG EdgeIndex": torch_geometric.EdgeIndex(
            edges, sparse_size=graph.shape, sort_order="col"
        ).fill_cache_(),
    }
    if isinstance(layer, SimpleConv):  # pyg-lib's softmax takes only 64-bit offsets.
        forms["PyG 32-bit CSR"] = torch_csr(graph)
    if torch_geometric.typing.WITH_TORCH_SPARSE:
        forms["PyG torch_sparse"] = torch_geometric.typing.SparseTensor(
            row=targets, col=sources, sparse_sizes=graph.shape
        ).fill_cache_()
    return {name: functools.partial(run, form) for name, form in forms.items()}


def max_by_jsparse(a: jsparse.SparseTensor, x: Any) -> Any:
    return jsparse.sparse_dense_matmul(a, x, reduce="max")


def max_by_hand(a: jsparse.SparseTensor, x: Any) -> Any:
    targets, sources = a.indices.T
    return jax.ops.segment_max(x[sources], targets, len(x), indices_are_sorted=True)


def maxima(graph: Matrix) -> Contenders:
    nodes, rng = graph.shape[0], np.random.default_rng(0)
    # No two numbers of a column are equal, since PyG gives a tie's whole gradient to one edge.
    x = rng.permuted(np.linspace([-1] * WIDTH, 1, nodes, dtype=np.float32), axis=0)
    operands = (graph, dense_operand(nodes, WIDTH), np.ascontiguousarray(x))
    return {
        "jsparse": with_jax(max_by_jsparse, *operands),
        **with_pyg(SimpleConv("max"), *operands),
        "jax.ops": with_jax(max_by_hand, *operands),
    }


def attend_by_hand(a: jsparse.SparseTensor, scores: Any, values: Any) -> Any:
    targets, sources = a.indices.T
    segments = {"segment_ids": targets, "num_segments": len(values), "indices_are_sorted": True}
    largest = jax.ops.segment_max(jax.lax.stop_gradient(scores), **segments)
    powers = jax.numpy.exp(scores - largest[targets])
    weights = powers / jax.ops.segment_sum(powers, **segments)[targets]
    return jax.ops.segment_sum(weights[:, :, None] * values[sources], **segments)


def scores_by_hand(a: jsparse.SparseTensor, of_targets: Any, of_sources: Any) -> Any:
    targets, sources = a.indices.T
    return jax.nn.leaky_relu(of_targets[targets] + of_sources[sources], SLOPE)


def attention_layer(score: Any, attend: Any, a: Any, x: Any, *parameters: Any) -> Any:
    """`GATConv`, with its parameters in its own shapes."""
    weights, as_target, as_source, bias = parameters
    values = (x @ weights.T).reshape(len(x), HEADS, -1)
    scores = score(a, (values * as_target).sum(axis=2), (values * as_source).sum(axis=2))
    return attend(a, scores, values).reshape(len(x), -1) + bias


def attention(graph: Matrix, score: Any = jsparse.graph.additive_scores) -> Contenders:
    torch.manual_seed(0)
    layer = GATConv(WIDTH, WIDTH // HEADS, HEADS, negative_slope=SLOPE, add_self_loops=False)
    parameters = (layer.lin.weight, layer.att_dst, layer.att_src, layer.bias)
    operands = (graph, *(dense_operand(graph.shape[0], WIDTH, seed) for seed in (0, 1)))
    arguments = (*operands, *(x.detach().numpy() for x in parameters))
    ours = functools.partial(attention_layer, score, jsparse.graph.attend)
    by_hand = functools.partial(attention_layer, scores_by_hand, attend_by_hand)
    return {
        "jsparse": with_jax(ours, *arguments),
        **with_pyg(layer, *operands, *parameters),
        "jax.ops": with_jax(by_hand, *arguments),
    }


def peak_megabytes(run: Callable[[], Any]) -> float:
    """How far the process's resident memory rises during a call, by Linux's own account."""

    def peak() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    time.sleep(0.3)  # XLA frees the last call's memory after that has returned.
    ctypes.CDLL(None).malloc_trim(0)  # Memory that earlier calls freed would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = peak()
    results = jax.block_until_ready(run())
    rise = peak() - before
    del results
    return rise / 1e6


def measure(work: str, contenders: Contenders) -> Row:
    results = {name: run() for name, run in contenders.items()}
    for arrays in zip(*results.values(), strict=True):
        require_equal(dict(zip(results, arrays, strict=True)), tolerance=1e-3)
    returned = sum(x.nbytes for x in results["jsparse"]) / 1e6
    del results, arrays
    # The first call of a turn pays for the gigabyte that the last contender has just freed.
    seconds = race(contenders, rounds=3, fewest_calls=3)
    peaks = ", ".join(f"{name} {peak_megabytes(run):.0f}" for name, run in contenders.items())
    return Row(work, seconds, note=f"peak MB, of which {returned:.0f} are results: {peaks}")


def rows(graph: Matrix, only: str) -> Iterator[Row]:
    works: dict[str, Callable[[Matrix], Contenders]] = {
        f"max aggregation, width {WIDTH}": maxima,
        f"attention layer, {HEADS} heads of {WIDTH // HEADS}": attention,
        "the same, with scores by indexing": functools.partial(attention, score=scores_by_hand),
    }
    return (measure(work, make(graph)) for work, make in works.items() if only in work)


if __name__ == "__main__":
    args = parse_arguments(__doc__)
    if args.graph is None:
        print("\nPassing messages is left out, since it needs --graph.")
    else:
        graph = read_graph(np.random.default_rng(0), args.graph)
        # With a loop at each node no row is empty, where `jax.ops.segment_max` would give -inf.
        graph = (abs(graph) + scipy.sparse.eye_array(graph.shape[0]) > 0).astype(np.float32)
        title = f"Messages: {graph.shape[0]:,} nodes, {graph.nnz:,} edges"
        print_table(title, rows(graph.tocsr().sorted_indices(), args.only))
