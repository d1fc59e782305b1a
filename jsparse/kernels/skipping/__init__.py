"""A dense product that skips zeros."""
