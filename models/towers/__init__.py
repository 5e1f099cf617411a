"""Towers, which turn media into rows of hidden states, and the processors that feed them."""
