"""Reads an EAGLE head's config, as its makers, SpecForge, ModelOpt and speculators write it."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import AutoConfig

from baton.models.registry import FAMILIES
from baton.models.traits import AttentionSpec, DecoderSpec
from baton.proto.errors import SetupError

# Switches of `eagle_config`, each with the one value that is implemented.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
}


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec:
    layer: DecoderSpec
    taps: tuple[int, ...]  # the target's layers whose inputs it reads; its depth is the last output
    draft_vocab_size: int | None  # None if it scores all tokens
    fc_norm: bool  # each tapped state has a norm
    norm_before_fc: bool  # all of them together have one
    norm_before_residual: bool  # the layer's residual starts from the normalised state
    norm_output: bool  # the next draft reads the state after the final norm


def is_eagle3(raw: dict[str, Any]) -> bool:
    if (kind := raw.get("speculators_model_type", "eagle3")) != "eagle3":
        raise SetupError(f"speculators_model_type {kind!r} is not supported")
    named = f"{raw.get('architectures')} {raw.get('speculators_model_type')}"
    has_taps = bool((raw.get("eagle_config") or {}).get("use_aux_hidden_state"))
    return has_taps or "draft_vocab_size" in raw or "eagle3" in named.lower()


def layer_config(raw: dict[str, Any]) -> dict[str, Any]:
    """The part of a draft's config that has a model's usual keys."""
    nested = raw.get("transformer_layer_config")
    return nested if isinstance(nested, dict) else raw


def read_layers(raw: dict[str, Any]) -> DecoderSpec:
    """The head's layers, which do not attend to position 0."""
    fields = layer_config(raw)
    # Some heads of Llama's architecture keep the model type of their target.
    if "Llama" in str(raw.get("architectures")) and fields is raw and "kv_lora_rank" not in raw:
        fields = raw | {"model_type": "llama"}
    if (kind := fields.get("model_type")) not in ("llama", "qwen3"):
        raise SetupError(f"an EAGLE head must be of the type 'llama' or 'qwen3', not {kind!r}")
    try:
        spec = FAMILIES[kind](AutoConfig.for_model(**fields))
    except SetupError:
        raise
    except Exception as error:  # transformers' validation raises many types
        raise SetupError(f"its config.json is not valid: {error}") from error
    assert isinstance(spec, DecoderSpec)
    window = fields.get("use_sliding_window") and kind == "llama" and fields.get("sliding_window")
    mixers = (each for each in spec.mixers if isinstance(each, AttentionSpec))
    hiding = (replace(each, first_key=1, window=window or each.window) for each in mixers)
    return replace(spec, mixers=tuple(hiding))


def read_eagle3(raw: dict[str, Any], target_layers: int) -> Eagle3Spec:
    options = raw.get("eagle_config") or {}
    for name, wanted in _FIXED.items():
        if options.get(name, wanted) != wanted:
            raise SetupError(f"{name} {options[name]!r} is not supported")
    layer, switches = read_layers(raw), raw | options
    return Eagle3Spec(
        layer=layer,
        taps=_taps(raw, options, target_layers),
        draft_vocab_size=raw.get("draft_vocab_size"),
        fc_norm=bool(switches.get("fc_norm") or switches.get("use_aux_norm")),
        norm_before_fc=bool(switches.get("norm_before_fc")),
        norm_before_residual=bool(switches.get("norm_before_residual")),
        norm_output=bool(switches.get("norm_output")),
    )


def _taps(raw: dict[str, Any], options: dict[str, Any], depth: int) -> tuple[int, ...]:
    name = "eagle_aux_hidden_state_layer_ids"
    if not (named := options.get(name) or raw.get(name)):
        if depth < 3:
            raise SetupError("an EAGLE-3 head needs a model of at least 3 layers")
        return 2, depth // 2, depth - 3
    if not (isinstance(named, list) and all(each in range(depth + 1) for each in named)):
        raise SetupError(f"{name} is {named}, and the model has {depth} layers")
    # `eagle_config` usually names layers by their outputs. A list that starts at the default's 2,
    # or that goes past the last layer, names them by their inputs, as one at the top level does.
    by_outputs = bool(options.get(name)) and named[0] != 2 and max(named) < depth
    return tuple(each + by_outputs for each in named)
