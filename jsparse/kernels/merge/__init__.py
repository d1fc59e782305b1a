"""Adding two lists of entries."""
