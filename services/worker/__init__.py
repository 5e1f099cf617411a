"""A worker: one engine, reachable by gateways and by other workers."""
