"""`baton bench`: loads an OpenAI-style server, and measures it as its users see it."""
