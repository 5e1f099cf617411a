"""A request's media: fetching, decoding and processing it, and its place in the prompt."""
