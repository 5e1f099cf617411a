"""Baton, a disaggregated LLM server."""

__version__ = "0.1.0"
