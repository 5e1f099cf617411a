"""Moves KV between the ranks of two workers. Start reading at `port.py`."""
