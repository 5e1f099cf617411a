"""Finds the two files of a PEFT adapter, and reads its config. It needs no torch."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from huggingface_hub.utils.tqdm import disable_progress_bars

from baton.models.loading.hub import local_folder, open_snapshot
from baton.proto.errors import SetupError
from baton.proto.sampling import Adapter

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Trainers add keys of their own, and peft ignores those. These are peft's options that change the
# result, and the form of name that it gives to a new variant. VeLoRA only changes training.
_VARIANT = re.compile(
    r"modules_to_save|trainable_token_indices|layer_replication"
    r"|alora_invocation_tokens|(arrow|kasa|megatron|(?!velora)\w*ora)_config|use_(?!rslora)\w*ora"
)
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "FEATURE_EXTRACTION"),
    "bias": (None, "none", "all", "lora_only"),
    # The other initialisations also change the model's own weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Modules = str | list[str] | None  # a regular expression, or the ends of names


class AdapterConfig(msgspec.Struct, frozen=True):
    """An adapter_config.json. Methods take a module's full name, as in `model.layers.0.mlp`."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: _Modules = None
    target_parameters: list[str] | None = None  # the ends of names
    exclude_modules: _Modules = None
    layers_to_transform: int | list[int] | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_parameter(self, parameter: str) -> bool:
        return _names(self.target_parameters, parameter)

    def targets(self, module: str, layer: int) -> bool:
        layers, targets = self.layers_to_transform, self.target_modules
        if _names(self.exclude_modules, module):
            return False
        if isinstance(targets, list) and module not in targets and layers not in (None, []):
            return _names(targets, module) and layer in (
                layers if isinstance(layers, list) else [layers]
            )
        return targets in (None, "all-linear") or _names(targets, module)


def _by_pattern(patterns: dict[str, Any], module: str, default: float) -> float:
    fitting = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    return float(next(fitting, default))


def _names(modules: _Modules, module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{end}") for end in modules or ())


def resolve_adapter(source: str, revision: str | None = None) -> Adapter:
    """Pins a hub id or a folder to its present commit and digest, which every worker checks."""
    return _read(source, revision)[0]


def read_adapter(adapter: Adapter) -> tuple[AdapterConfig, bytes]:
    """The adapter's config and weights. Raises SetupError if they no longer have its digest."""
    found, config, weights = _read(adapter.source, adapter.commit)
    if found.digest != adapter.digest:
        raise SetupError(
            f"the adapter {adapter.source} has changed since it was loaded: "
            f"its digest is {found.digest}, not {adapter.digest}"
        )
    return config, weights


def _read(source: str, revision: str | None) -> tuple[Adapter, AdapterConfig, bytes]:
    snapshot = None
    if folder := local_folder(source):
        source = str(folder)
    else:
        snapshot = open_snapshot(source, revision, [_CONFIG])
        folder = snapshot.folder
    try:
        text = _first_file(folder, _CONFIG)
        config = _parse(source, text)
        if snapshot:
            with disable_progress_bars():
                snapshot.fetch_first(_WEIGHTS)
        weights = _first_file(folder, *_WEIGHTS)
    except OSError as error:
        raise SetupError(f"cannot read the adapter {source}: {error}") from error
    digest = hashlib.sha256(hashlib.sha256(text).digest())
    digest.update(weights)
    commit = snapshot.commit if snapshot else None
    return Adapter(source, commit, digest.hexdigest()[:32]), config, weights


def _first_file(folder: Path, *names: str) -> bytes:
    for name in names:
        if (folder / name).is_file():
            return (folder / name).read_bytes()
    raise SetupError(f"{folder} is not a PEFT adapter: it has no {names[0]}")


def _parse(source: str, text: bytes) -> AdapterConfig:
    try:
        raw = msgspec.convert(json.loads(text), dict[str, Any])
        config = msgspec.convert({k: v for k, v in raw.items() if v is not None}, AdapterConfig)
        for patterns in (config.target_modules, config.exclude_modules):
            _names(patterns, "")
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            re.compile(f"({pattern})")
    except (ValueError, msgspec.ValidationError, re.error) as error:
        raise SetupError(f"{_CONFIG} of {source} is not valid: {error}") from error
    refused = [name for name, allowed in _ALLOWED.items() if raw.get(name) not in allowed]
    refused += [name for name, value in raw.items() if value and _VARIANT.fullmatch(name)]
    if refused:
        setting = f"{refused[0]} {json.dumps(raw.get(refused[0]))}"
        raise SetupError(f"the adapter {source} has {setting}, which is not supported")
    return config
