"""Rotary embeddings, writes to the KV cache, and attention over its blocks."""
