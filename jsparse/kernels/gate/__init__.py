"""A value that waits for others, at no cost."""
