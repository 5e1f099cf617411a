"""Scheduling and running steps. It knows token ids, not text or sockets."""
