"""The disk tier, as a worker's first rank runs it: what to write, and when to read."""
