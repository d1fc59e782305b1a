"""Sorting coordinates, and finding the runs of equal ones."""
