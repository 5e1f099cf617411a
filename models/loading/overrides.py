"""--hf-overrides: a folder of links to a checkpoint's files, with a changed config.json.

Everything that reads the config then sees the change, and so does its digest: services with other
overrides never mix.
"""

import hashlib
import json
import os
import secrets
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import cached_assets_path

from baton.models.loading.config_files import json_object, read_config
from baton.models.loading.hub import Checkpoint
from baton.proto.errors import SetupError


def overridden(checkpoint: Checkpoint, overrides: str | None) -> Checkpoint:
    """`checkpoint`, with the JSON object `overrides` merged into its config."""
    if not (changes := json_object("--hf-overrides", overrides)):
        return checkpoint
    source = checkpoint.folder.resolve()
    config = json.dumps(_merged(read_config(source), changes), sort_keys=True).encode()
    # The files' names are part of the folder's, so that a link never outlives its file.
    names = sorted(set(os.listdir(source)) - {"config.json"})
    name = hashlib.sha256(os.fsencode(repr((source, names))) + config).hexdigest()[:32]
    try:
        folder = cached_assets_path("baton", "overrides") / name
        if not folder.exists():
            _make(folder, [source / name for name in names], config)
    except OSError as error:
        raise SetupError(f"--hf-overrides needs to write in HF_HOME: {error}") from error
    return replace(checkpoint, folder=folder)


def _merged(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies `changes`. As in vLLM, a nested model's config is merged, and all else replaced."""
    merged = config | changes
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(old := config.get(name), dict):
            merged[name] = _merged(old, value) if name.endswith("_config") else value
    return merged


def _make(folder: Path, files: list[Path], config: bytes) -> None:
    """Makes the folder in one step, since the services of a host race to make it."""
    (draft := folder.with_suffix(f".{secrets.token_hex(8)}")).mkdir()
    for file in files:
        (draft / file.name).symlink_to(file)
    (draft / "config.json").write_bytes(config)
    try:
        draft.rename(folder)
    except OSError:
        if not folder.exists():
            raise
        shutil.rmtree(draft)
