"""The scores of additive attention."""
