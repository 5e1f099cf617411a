"""Qwen 2, with biases in attention, and Qwen 3, with QK-norm. Both may have experts."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import (
    activation,
    attention,
    decoder,
    experts,
    gated_mlp,
    rms_norm,
    windowed,
)
from baton.models.traits import BlockSpec, DecoderSpec, DenseMlpSpec, ExpertsSpec


def qwen2(config: Any) -> DecoderSpec:
    return decoder(config, windowed(config, attention(config, qkv_bias=True)), gated_mlp(config))


def qwen2_moe(config: Any) -> DecoderSpec:
    mixer = attention(config, qkv_bias=config.qkv_bias)
    mixers = windowed(config, mixer) if config.use_sliding_window else mixer
    sparse = with_shared_expert(config, config.norm_topk_prob)
    return decoder(config, mixers, experts_by_layer(config, sparse))


def qwen3(config: Any) -> DecoderSpec:
    mixer = attention(config, bias=config.attention_bias, qk_norm=rms_norm(config))
    return decoder(config, windowed(config, mixer), gated_mlp(config))


def qwen3_moe(config: Any) -> DecoderSpec:
    size = config.moe_intermediate_size
    sparse = experts(config, intermediate_size=size, renormalize=config.norm_topk_prob)
    return replace(qwen3(config), mlps=tuple(experts_by_layer(config, sparse)))


def with_shared_expert(config: Any, renormalize: bool) -> ExpertsSpec:
    """Routed experts beside one shared expert, which has a gate of its own."""
    size, function = config.shared_expert_intermediate_size, activation(config.hidden_act)
    return experts(
        config,
        intermediate_size=config.moe_intermediate_size,
        renormalize=renormalize,
        shared=DenseMlpSpec(name="shared_expert", intermediate_size=size, activation=function),
        shared_gate="shared_expert_gate",
    )


def experts_by_layer(config: Any, sparse: ExpertsSpec) -> list[BlockSpec]:
    """`sparse` in the layers that have experts, and a dense MLP in the others."""
    step, count = config.decoder_sparse_step, config.num_hidden_layers
    layers = set(range(step - 1, count, step)) - set(config.mlp_only_layers)
    return [sparse if layer in layers else gated_mlp(config) for layer in range(count)]
