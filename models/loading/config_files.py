"""Reads a checkpoint's JSON files, and the flags that change what they say."""

import json
from pathlib import Path
from typing import Any

from baton.models.loading.mistral_params import config_from_params
from baton.proto.errors import SetupError

_MODELOPT = "hf_quant_config.json"


def config_file(folder: Path) -> Path:
    """The model's config.json, or the params.json that replaces it in Mistral's own layout."""
    usual, own = folder / "config.json", folder / "params.json"
    return own if own.exists() and not usual.exists() else usual


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """A JSON object. A params.json in place of config.json is read as the latter."""
    if name == "config.json" and (file := config_file(folder)).name != name:
        return config_from_params(read_config(folder, file.name))
    try:
        # As bytes, so that a byte-order mark is fine.
        config = json.loads((folder / name).read_bytes(), object_hook=_special_float)
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read {folder / name}: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{folder / name} does not hold a JSON object")
    # Older releases of ModelOpt describe their checkpoints only in a file of their own.
    is_plain = name == "config.json" and not config.get("quantization_config")
    if is_plain and (folder / _MODELOPT).exists():
        config["quantization_config"] = read_config(folder, _MODELOPT) | {
            "quant_method": "modelopt"
        }
    return config


def json_object(flag: str, value: object) -> dict[str, Any]:
    """A flag's JSON object. `baton.LLM` also takes it as a dict."""
    try:
        value = json.loads(value or "{}") if isinstance(value, str | None) else value
    except ValueError as error:
        raise SetupError(f"{flag} takes a JSON object: {error}") from error
    if not isinstance(value, dict):
        raise SetupError(f"{flag} takes a JSON object")
    return value


def _special_float(entry: dict[str, Any]) -> Any:
    """Decodes `{"__float__": "Infinity"}`, which transformers writes to keep a file valid JSON."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
