"""Candidate samplers, and the losses that use them."""
