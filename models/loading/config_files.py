"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from baton.proto.errors import SetupError


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        config = json.loads((folder / name).read_bytes())  # bytes, so a byte-order mark is fine
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {folder / name}: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{folder / name} does not hold a JSON object")
    return config
