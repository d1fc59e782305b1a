"""Solves by the LU factorisation."""
