"""Turning pairs of a row and a column into compressed rows."""
