"""Solves by substitution."""
