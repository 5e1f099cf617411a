"""What a checkpoint's config says about its decoder. Whatever Baton cannot run is refused here."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from baton.models.families import FAMILIES, Traits
from baton.models.quantization.config import Quantization, read_quantization
from baton.proto.errors import SetupError

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
# Their makers' checkpoints still point to code that has since become part of transformers.
_ADOPTED_CODE = {"phi3": "Phi3ForCausalLM", "falcon": "FalconForCausalLM"}
_ALIBI_CONTEXT = 2048  # BLOOM's training length, which its config need not state


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Traits):
    config: Any  # transformers' own, which knows the old and new spellings of RoPE scaling
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # the most that may be asked for
    tied_embeddings: bool
    eos_ids: tuple[int, ...]
    dtype: str
    quantization: Quantization

    @property
    def parameter_count(self) -> int:
        return self._parameters(self.mixture.experts if self.mixture else 0)

    @property
    def active_parameter_count(self) -> int:
        """Those that one token meets."""
        return self._parameters(self.mixture.chosen if self.mixture else 0)

    def weight_bytes(self, dtype: str = "auto", at_load: str | None = None) -> int:
        """About what a GPU holds, under --dtype and --quantization."""
        if dtype == "float32":
            return 4 * self.parameter_count
        stored = [scheme.bits for scheme in self.quantization.schemes]
        if not (stored or at_load):
            return 2 * self.parameter_count
        tables = self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)
        bits = max(stored or [8]) + 0.25  # with a scale and a zero point for 128 weights
        return 2 * tables + int((self.parameter_count - tables) * bits / 8)

    def _parameters(self, experts: int) -> int:
        inner = self.layers * self.inner_size
        if mixture := self.mixture:
            inner += len(mixture.layers) * (experts * mixture.inner_size - self.inner_size)
        attention = self.layers * 2 * (self.heads + self.kv_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return self.hidden_size * (attention + (3 if self.names.gate else 2) * inner + embeddings)

    @property
    def ropes(self) -> dict[str | None, dict[str, Any]]:
        """RoPE's parameters: under None if all layers share them, else by type of layer."""
        return _ropes(self.config, self)

    @property
    def rotary_dim(self) -> int:
        """How many of a head's first values rotate."""
        shares = (rope.get("partial_rotary_factor", 1) for rope in self.ropes.values())
        return int(self.head_dim * next(shares, 0))

    @property
    def default_context(self) -> int:
        """LongRoPE and dynamic RoPE turn every position differently in a longer context, so that
        is asked for."""
        limits = [self.context]
        for rope in self.ropes.values():
            if rope["rope_type"] == "longrope":
                limits.append(int(rope["original_max_position_embeddings"]))
            elif rope["rope_type"] == "dynamic":
                limits.append(self.config.max_position_embeddings)
        return min(limits)

    def rope_regime(self, context: int) -> str:
        """Workers share KV only within one regime."""
        if context <= self.default_context:
            return ""
        is_dynamic = any(rope["rope_type"] == "dynamic" for rope in self.ropes.values())
        return f"dynamic {context}" if is_dynamic else "long"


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
    quantization = read_quantization(raw)
    try:
        if (raw.get("rope_scaling") or {}).get("type") == "su":  # transformers 5.17 trips on it
            raw["rope_scaling"]["type"] = "longrope"
        whole = AutoConfig.for_model(**raw)
        spec = _describe(folder, whole, whole.get_text_config(), quantization)
        _refuse_inconsistent(spec)
    except SetupError:
        raise
    except Exception as error:  # transformers' validation raises many types
        raise SetupError(f"{folder / 'config.json'} is not valid: {error}") from error
    return spec


def _describe(folder: Path, whole: Any, config: Any, quantization: Quantization) -> ModelSpec:
    """`config` is the part of `whole` that describes the decoder."""
    traits, heads = FAMILIES[whole.model_type](config), config.num_attention_heads
    return ModelSpec(
        **vars(traits),
        config=config,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=traits.stored_kv_heads or getattr(config, "num_key_value_heads", heads),
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        context=_context(config, traits),
        tied_embeddings=whole.tie_word_embeddings,
        eos_ids=_eos_ids(folder, whole, config),
        dtype=str(whole.dtype or "float32").removeprefix("torch."),
        quantization=quantization,
    )


def _ropes(config: Any, traits: Traits) -> dict[str | None, dict[str, Any]]:
    if traits.positions != "rotary":
        return {}
    rope = config.rope_parameters
    return {None: rope} if "rope_type" in rope else {k: rope[k] for k in config.layer_types}


def _context(config: Any, traits: Traits) -> int:
    if traits.positions == "alibi":
        return getattr(config, "seq_length", None) or _ALIBI_CONTEXT
    lengths = [config.max_position_embeddings]
    for rope in _ropes(config, traits).values():
        # These are switched on by adding them to a config, whose stated length stays the old one.
        if rope["rope_type"] == "yarn":
            lengths.append((rope["factor"] or 1) * rope["original_max_position_embeddings"])
        elif rope["rope_type"] == "dynamic":
            lengths.append(rope["factor"] * config.max_position_embeddings)
    return int(max(lengths))


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    family, code = str(raw.get("model_type")), raw.get("auto_map")
    name = isinstance(code, dict) and (code.get("AutoModelForCausalLM") or code.get("AutoModel"))
    if name and str(name).rpartition(".")[2] != _ADOPTED_CODE.get(family):
        raise SetupError(f"the model needs remote code ({name}), which Baton never runs")
    if family not in FAMILIES:
        raise SetupError(f"the model type {family!r} is not supported, only {', '.join(FAMILIES)}")
    task = r"\w+For(?!CausalLM|ConditionalGeneration)[A-Z]\w+"
    if other := re.search(task, str(raw.get("architectures"))):
        raise SetupError(f"the architecture {other[0]} is not supported: it generates no text")


def _refuse_inconsistent(spec: ModelSpec) -> None:
    for name, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
        if getattr(spec.config, name, None) not in (None, causal):
            raise SetupError(f"{name} {not causal} is not supported: attention is causal")
    if spec.heads % spec.kv_heads:
        raise SetupError("num_attention_heads is not a multiple of num_key_value_heads")
    if spec.head_dim % 2 or spec.rotary_dim % 2 or spec.rotary_dim > spec.head_dim:
        raise SetupError(f"heads of {spec.head_dim}, {spec.rotary_dim} rotary, are not supported")
    for rope in spec.ropes.values():
        if (kind := rope["rope_type"]) not in _ROPE_TYPES:
            known = ", ".join(_ROPE_TYPES)
            raise SetupError(f"RoPE scaling {kind!r} is not supported, only {known}")
        if (share := rope.get("partial_rotary_factor", 1)) != 1 and not spec.partial_rotary:
            raise SetupError(f"partial_rotary_factor {share} is not supported in this family")


def _eos_ids(folder: Path, whole: Any, config: Any) -> tuple[int, ...]:
    named = [getattr(whole, "eos_token_id", None), config.eos_token_id]
    if (folder / "generation_config.json").exists():
        named.append(read_config(folder, "generation_config.json").get("eos_token_id"))
    ids = {each for entry in named for each in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(each for each in ids if each is not None and 0 <= each < config.vocab_size))
