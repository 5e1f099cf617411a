"""The HTTP front: protocols, templates, tokenizing and detokenizing. It imports no torch."""
