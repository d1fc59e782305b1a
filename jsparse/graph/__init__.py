"""Graph networks: attention, neighbour sampling, and batches of graphs."""

from jsparse.graph.attention import attend
from jsparse.graph.batching import Graph, GraphBatch, batch, unbatch
from jsparse.graph.edges import add_self_loops, from_edge_index, remove_self_loops, to_undirected
from jsparse.graph.epochs import batches
from jsparse.graph.sampling import SampledLayers, sample_layers, sample_neighbors
from jsparse.graph.scores import additive_scores
from jsparse.graph.weights import PreparedWeights, prepare_weights

__all__ = [
    "Graph",
    "GraphBatch",
    "PreparedWeights",
    "SampledLayers",
    "add_self_loops",
    "additive_scores",
    "attend",
    "batch",
    "batches",
    "from_edge_index",
    "prepare_weights",
    "remove_self_loops",
    "sample_layers",
    "sample_neighbors",
    "to_undirected",
    "unbatch",
]
