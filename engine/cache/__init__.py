"""Which sequence holds which block of the cache, and which blocks can be reused. No tensors."""
