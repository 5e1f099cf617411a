"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from baton.proto.errors import SetupError


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        # As bytes, so that a byte-order mark is fine.
        config = json.loads((folder / name).read_bytes(), object_hook=_special_float)
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read {folder / name}: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{folder / name} does not hold a JSON object")
    return config


def _special_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as `{"__float__": "Infinity"}`, to keep the file valid JSON."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
