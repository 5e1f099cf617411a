"""Saves a process that needs no tensors the seconds and the memory that torch takes."""

import os
import sys


def keep_torch_out() -> None:
    """transformers imports torch if it can, though configs and tokenizers have no use for it."""
    if "transformers" not in sys.modules:  # or it has seen torch already, and counts on it
        # To the import system, None means "not installed".
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
