"""`baton plan`: how to divide cards between prefill and decode, by simulation."""
