"""Rows of an array that stays in a mapped file."""
