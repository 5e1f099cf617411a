"""The protocols: each module reads a request of its protocol and writes the response in it."""
