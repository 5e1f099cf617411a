"""`baton serve`: translates a vLLM command line into one for `baton up`."""
