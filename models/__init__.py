"""Checkpoints, and the models that run them. Start at `model.py` and `registry.py`."""
