"""Ops on a `SparseTensor`'s entries and shape."""
