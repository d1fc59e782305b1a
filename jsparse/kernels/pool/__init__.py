"""A pooled lookup in one pass."""
