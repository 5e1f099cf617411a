"""What clients keep in Redis."""
