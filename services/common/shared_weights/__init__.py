"""Weights that the workers on one card share. A holder process owns them, and workers map them."""
