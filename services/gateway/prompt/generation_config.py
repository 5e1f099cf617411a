"""What a checkpoint's configuration files say about sampling and stopping."""

import codecs
from pathlib import Path
from typing import TypeVar

import msgspec

from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.request import ModelDefaults, Positive

_Config = TypeVar("_Config")


class _Overrides(ModelDefaults, kw_only=True, forbid_unknown_fields=True):
    max_new_tokens: Positive | None = None


class GenerationConfig(ModelDefaults, kw_only=True):
    """The checkpoint's defaults, mostly from generation_config.json."""

    max_new_tokens: Positive | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def eos_ids(self) -> list[int]:
        named = self.eos_token_id
        return [named] if isinstance(named, int) else named or []


class _ModelConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def load_generation_config(folder: Path, settings: GatewaySettings) -> GenerationConfig:
    """Reads a checkpoint's files. The EOS ids include config.json's, at which workers stop too."""
    config = _read_config(folder / "generation_config.json", GenerationConfig)
    if settings.generation_config == "vllm":
        config = GenerationConfig(eos_token_id=config.eos_token_id)
    try:
        own = msgspec.json.decode(settings.override_generation_config or "{}", type=_Overrides)
    except msgspec.DecodeError as error:
        raise SetupError(f"cannot use --override-generation-config: {error}") from error
    for name, value in msgspec.structs.asdict(own).items():
        if value is not None:
            setattr(config, name, value)
    model = _read_config(folder / "config.json", _ModelConfig)
    config.eos_token_id = config.eos_ids + GenerationConfig(eos_token_id=model.eos_token_id).eos_ids
    return config


def _read_config(path: Path, kind: type[_Config]) -> _Config:
    if not path.exists():
        return kind()
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=kind)
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"cannot use {path}: {error}") from error
