"""Moves KV between workers: `pull` is the receiving side, and `push` the sending side."""
