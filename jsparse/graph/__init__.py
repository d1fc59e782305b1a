"""Graph networks: attention, neighbour sampling, and batches of graphs."""

__all__: list[str] = []
