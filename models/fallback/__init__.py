"""Runs a decoder that has no family file with the model code of transformers."""
