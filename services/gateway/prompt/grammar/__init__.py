"""Structured output: from what clients ask for to a grammar that is safe to give a worker."""
