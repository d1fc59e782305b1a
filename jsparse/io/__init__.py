"""From files, strings and ragged lists to batches of a fixed shape."""
