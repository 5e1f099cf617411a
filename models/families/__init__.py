"""Model families: each turns a config into a `ModelSpec`. Nothing here imports torch."""
