"""Loads a model onto one rank, and runs steps on its device."""
