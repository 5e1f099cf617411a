"""The HTTP server, which handles all text. It imports no torch.

A request goes through `http`, `api` (parsing), `prompt`, the router, `reply`, and `api` again (the
response). `pipeline.py` and `run.py` drive the three steps in the middle.
"""
