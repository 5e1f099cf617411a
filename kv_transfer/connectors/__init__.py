"""The ways to move KV between two ranks. Each implements the interface in `base`."""
