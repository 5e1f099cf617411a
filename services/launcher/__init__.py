"""`baton up`: a whole cluster on this host."""
