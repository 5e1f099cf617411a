"""Number formats. Each is one `LinearMethod` in a file of its own, listed in `formats.py`."""
