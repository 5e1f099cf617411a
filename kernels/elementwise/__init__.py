"""Norms and activation functions."""
