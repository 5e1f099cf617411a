"""The disk tier's files: their format, their folder, and the copies to and from a pool."""
