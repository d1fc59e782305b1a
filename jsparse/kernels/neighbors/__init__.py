"""Neighbour sampling: drawing entries of some rows, and numbering the nodes that they reach."""
