"""Generating without a server: the gateway's text pipeline over an engine in this process."""
