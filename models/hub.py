"""Turns MODEL, a hub id or a folder, into files on this host."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.proto.errors import SetupError

# The first of these that a checkpoint has is its weights, or lists their shards.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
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
            names = [*_SMALL_FILES, WEIGHT_FILES[0]] if weights else _SMALL_FILES
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=names))
        # A snapshot's folder is named after its commit. Going on from that, a branch that moves
        # during the download cannot mix two revisions.
        if weights:
            _download_weights(model, folder)
    except (OSError, errors.HFValidationError) as error:
        raise SetupError(explain_failure(error, model, revision)) from error
    return Checkpoint(model, folder, folder.name)


def shard_names(file: Path) -> list[str]:
    """The files that hold the tensors, given one of `WEIGHT_FILES`."""
    if file.suffix != ".json":
        return [file.name]
    try:
        return sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"cannot read the weight_map of {file}: {error}") from error


def _download_weights(model: str, folder: Path) -> None:
    cached = [name for name in WEIGHT_FILES if (folder / name).exists()]
    candidates = cached[:1] or WEIGHT_FILES[1:]  # the first came with the small files, if at all
    for name in candidates:
        try:
            file = Path(hf_hub_download(model, name, revision=folder.name))
        except errors.RemoteEntryNotFoundError:
            if name == candidates[-1]:
                raise
        else:
            break
    for shard in shard_names(file):
        hf_hub_download(model, shard, revision=folder.name)


def explain_failure(error: Exception, model: str, revision: str | None) -> str:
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
            return (
                f"{model} lacks weights: it needs model.safetensors or pytorch_model.bin, or shards"
            )
        case errors.LocalEntryNotFoundError():
            wanted = f"{model} at revision {revision}" if revision else model
            missing = f"{wanted} is not a folder and is not complete in {constants.HF_HUB_CACHE}"
            if constants.HF_HUB_OFFLINE:
                return f"{missing}, and HF_HUB_OFFLINE forbids downloading it"
            return f"{missing}, and the hub did not provide it: {error.__cause__}"
    return f"cannot download {model}: {error}"
