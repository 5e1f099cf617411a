"""Opens a checkpoint whose weights are to replace those of a running model."""

from dataclasses import replace
from pathlib import Path

from baton.engine.config import EngineConfig
from baton.engine.execution.loading import open_source, read_spec
from baton.engine.weights.reloader import NewWeights, Reloader, settings_of
from baton.models.loading.hub import fetch_checkpoint
from baton.models.loading.overrides import overridden
from baton.proto.errors import SetupError


def open_update(
    path: str, reloader: Reloader, config: EngineConfig, hf_overrides: str | None
) -> NewWeights:
    """Opens a folder or a hub id, and hashes it. Raises SetupError if it is another model."""
    checkpoint = overridden(fetch_checkpoint(path, weights=True), hf_overrides)
    ours, theirs = reloader.settings, settings_of(read_spec(checkpoint, config))
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise SetupError(
                f"{path} has {key} {theirs.get(key)!r}, and the running model {ours.get(key)!r}: "
                "an update can change only weights"
            )
    return _open(checkpoint.folder, reloader, replace(config, load_format="auto"))


def open_original(reloader: Reloader, config: EngineConfig) -> NewWeights:
    """The weights that the model started with, if their files are still the same."""
    return _open(reloader.checkpoint.folder, reloader, config)


def _open(folder: Path, reloader: Reloader, config: EngineConfig) -> NewWeights:
    like = reloader.loader.weights
    source = open_source(folder, config, like.device, like.dtype)
    return NewWeights(source, source.digest())
