"""Keeps torch out of a process that needs no tensors, which saves seconds and memory."""

import os
import sys


def keep_torch_out() -> None:
    """Makes `import torch` fail, or transformers would load it even for a config or tokenizer."""
    if "transformers" not in sys.modules:  # else it has already found torch, and relies on it
        # To the import system, None means "not installed".
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
