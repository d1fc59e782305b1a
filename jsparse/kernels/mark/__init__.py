"""Notes which rows a step has touched."""
