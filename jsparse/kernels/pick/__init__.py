"""Picking slices of a tensor on the host."""
