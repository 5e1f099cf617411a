"""Turns MODEL, a hub id or a folder, into files on this host."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.proto.errors import SetupError

_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_TORCH_WEIGHTS = "pytorch_model.bin"  # how most EAGLE heads are published
# Named one by one: repositories also hold ONNX exports and second copies of their weights.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    commit: str | None  # None for a folder

    @property
    def config_digest(self) -> str:
        """The same for every copy of one config.json, wherever it lies."""
        try:
            return hashlib.sha256((self.folder / "config.json").read_bytes()).hexdigest()[:16]
        except OSError as error:
            raise SetupError(f"cannot read config.json of {self.name}: {error.strerror}") from error


def fetch_checkpoint(model: str, revision: str | None = None, *, weights: bool) -> Checkpoint:
    """Find `model`, downloading what the cache lacks: config and tokenizer, and maybe weights."""
    if os.path.isdir(path := os.path.expanduser(model)):
        return Checkpoint(model, Path(path).resolve(), None)
    if model.startswith(("/", ".", "~")):
        raise SetupError(f"there is no folder {model}")
    try:
        with disable_progress_bars():
            names = [*_SMALL_FILES, _INDEX] if weights else _SMALL_FILES
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=names))
        # A snapshot's folder is named after its commit. Going on from that, a branch that moves
        # during the download cannot mix two revisions.
        if weights:
            _download_weights(model, folder)
    except (OSError, errors.HFValidationError) as error:
        raise SetupError(_explain(error, model, revision)) from error
    return Checkpoint(model, folder, folder.name)


def _download_weights(model: str, folder: Path) -> None:
    if (folder / _INDEX).exists():
        for shard in sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())):
            hf_hub_download(model, shard, revision=folder.name)
    elif not (folder / _TORCH_WEIGHTS).exists():
        try:
            hf_hub_download(model, _WEIGHTS, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            hf_hub_download(model, _TORCH_WEIGHTS, revision=folder.name)


def _explain(error: Exception, model: str, revision: str | None) -> str:
    match error:
        case errors.HFValidationError():
            return f"{model!r} is neither a folder nor a hub id of the form owner/name"
        case errors.GatedRepoError():
            return (
                f"{model} is gated: ask for access at {constants.ENDPOINT}/{model}, "
                "then set HF_TOKEN to a token of that account"
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{model} is not a folder, and the hub has no such model: "
                "check the spelling, or set HF_TOKEN if it is private"
            )
        case errors.RevisionNotFoundError():
            return f"{model} has no revision {revision!r}"
        case errors.RemoteEntryNotFoundError():
            return f"{model} lacks weights: it needs {_WEIGHTS}, or the shards that {_INDEX} names"
        case errors.LocalEntryNotFoundError():
            wanted = f"{model} at revision {revision}" if revision else model
            missing = f"{wanted} is not a folder and is not complete in {constants.HF_HUB_CACHE}"
            if constants.HF_HUB_OFFLINE:
                return f"{missing}, and HF_HUB_OFFLINE forbids downloading it"
            return f"{missing}, and the hub did not provide it: {error.__cause__}"
    return f"cannot download {model}: {error}"
