"""An optimiser's step on the rows that a gradient touches."""
