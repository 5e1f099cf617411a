"""Layers whose state is a fixed size for each sequence."""
