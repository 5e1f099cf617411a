"""`baton up`: starts and supervises a whole cluster on this host."""
