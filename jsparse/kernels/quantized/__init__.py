"""Rows of 8 or 4 bits: making them, reading them, and pooling them."""
