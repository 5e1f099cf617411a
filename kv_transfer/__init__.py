"""Moving KV from the worker that holds it to the one that needs it."""
