"""Cohere's Command and Aya: attention beside the MLP under one LayerNorm, and scaled logits."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, windowed
from baton.models.traits import AttentionSpec, DecoderSpec, Names, NormSpec


def cohere(config: Any) -> DecoderSpec:
    mixer = _attention(config, qk_norm=_norm(config) if config.use_qk_norm else None)
    return _decoder(config, mixer)


def cohere2(config: Any) -> DecoderSpec:
    """The spec of Cohere 2, in which only the layers with a sliding window have RoPE."""
    mixers = windowed(config, _attention(config))
    return _decoder(config, [replace(each, rope=each.window > 0) for each in mixers])


def _attention(config: Any, **traits: Any) -> AttentionSpec:
    return attention(config, config.attention_bias, interleaved_rope=True, **traits)


def _norm(config: Any) -> NormSpec:
    return NormSpec("layer_no_bias", config.layer_norm_eps)


def _decoder(config: Any, mixers: AttentionSpec | list[AttentionSpec]) -> DecoderSpec:
    return decoder(
        config,
        mixers,
        gated_mlp(config),
        norm=_norm(config),
        names=Names(mlp_norm="input_layernorm"),
        parallel=True,
        logit_scale=config.logit_scale,
    )
