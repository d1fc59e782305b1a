"""Hashing strings."""
