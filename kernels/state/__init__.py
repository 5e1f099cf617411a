"""What stays on the device between steps: the cache's tensors and each sequence's row."""
