"""Quantised checkpoints: what their configs say, and how their matrices are stored."""
