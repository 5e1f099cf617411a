"""Pausing, sleeping and new weights: what a trainer asks of a worker."""
