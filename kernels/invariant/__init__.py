"""Kernels for --deterministic: a token's result does not depend on what else is in its step."""
