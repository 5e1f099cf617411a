"""HTTP for every protocol: connection limits, keys, request bodies, responses and shutdown."""
