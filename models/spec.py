"""What a checkpoint's config says about its decoder. Whatever Baton cannot run is refused here."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from baton.proto.errors import SetupError

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    config: Any  # transformers' own, which knows the old and new spellings of RoPE scaling
    vocab_size: int
    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    context: int
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    eos_ids: tuple[int, ...]
    dtype: str

    @property
    def parameter_count(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (self.layers * (attention + 3 * self.inner_size) + embeddings)


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    try:
        config = json.loads((folder / name).read_bytes())  # bytes, so a byte-order mark is fine
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {folder / name}: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{folder / name} does not hold a JSON object")
    return config


def load_spec(folder: Path) -> ModelSpec:
    raw = read_config(folder)
    _refuse_unsupported(raw)
    try:
        config = AutoConfig.for_model(**raw)
    except Exception as error:  # its validation raises many types
        raise SetupError(f"{folder / 'config.json'} is not valid: {error}") from error
    if (rope := config.rope_parameters.get("rope_type", "default")) not in _ROPE_TYPES:
        raise SetupError(f"RoPE scaling {rope!r} is not supported, only {', '.join(_ROPE_TYPES)}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("num_attention_heads is not a multiple of num_key_value_heads")
    return ModelSpec(
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        inner_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        norm_eps=config.rms_norm_eps,
        context=config.max_position_embeddings,
        tied_embeddings=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        eos_ids=_eos_ids(folder, config),
        dtype=str(config.dtype or "float32").removeprefix("torch."),
    )


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if (family := raw.get("model_type")) != "llama":
        raise SetupError(f"the model type {family!r} is not supported: Baton runs 'llama' models")
    quantization = raw.get("quantization_config") or {}
    only_kv_scales = quantization.get("kv_cache_scheme") and not quantization.get("config_groups")
    if quantization and not only_kv_scales:
        raise SetupError(f"quantisation ({quantization.get('quant_method')}) is not supported")
    if (activation := raw.get("hidden_act", "silu")) != "silu":
        raise SetupError(f"the activation {activation!r} is not supported")
    if (factor := raw.get("partial_rotary_factor") or 1) != 1:
        raise SetupError(f"partial_rotary_factor {factor} is not supported")


def _eos_ids(folder: Path, config: Any) -> tuple[int, ...]:
    named = [config.eos_token_id]
    if (folder / "generation_config.json").exists():
        named.append(read_config(folder, "generation_config.json").get("eos_token_id"))
    ids = {each for entry in named for each in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(each for each in ids if each is not None and 0 <= each < config.vocab_size))
