"""Graph networks: attention, neighbour sampling, and batches of graphs."""

from jsparse.graph.attention import attend
from jsparse.graph.scores import additive_scores

__all__ = ["additive_scores", "attend"]
