"""Ops on the rows of dense arrays: lookups, segment reductions and scatters."""
