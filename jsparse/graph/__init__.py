"""Graph networks: attention, neighbour sampling, and batches of graphs."""

from jsparse.graph.attention import attend

__all__ = ["attend"]
