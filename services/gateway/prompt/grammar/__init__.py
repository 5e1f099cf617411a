"""Structured output: builds and checks the llguidance grammar that a worker will enforce."""
