"""`baton doctor`: finds what keeps a cluster from working, and says what to do."""
