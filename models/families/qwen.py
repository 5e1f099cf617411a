"""Qwen 2, with biased queries, keys and values, and Qwen 3, with QK-norm and maybe experts."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import attention, decoder, experts, gated_mlp, rms_norm, windowed
from baton.models.traits import BlockSpec, DecoderSpec, ExpertsSpec


def qwen2(config: Any) -> DecoderSpec:
    return decoder(config, windowed(config, attention(config, qkv_bias=True)), gated_mlp(config))


def qwen3(config: Any) -> DecoderSpec:
    mixer = attention(config, bias=config.attention_bias, qk_norm=rms_norm(config))
    return decoder(config, windowed(config, mixer), gated_mlp(config))


def qwen3_moe(config: Any) -> DecoderSpec:
    size = config.moe_intermediate_size
    sparse = experts(config, intermediate_size=size, renormalize=config.norm_topk_prob)
    return replace(qwen3(config), mlps=tuple(experts_by_layer(config, sparse)))


def experts_by_layer(config: Any, sparse: ExpertsSpec) -> list[BlockSpec]:
    """`sparse` in the layers that have experts, and a dense MLP in the others."""
    step, count = config.decoder_sparse_step, config.num_hidden_layers
    layers = set(range(step - 1, count, step)) - set(config.mlp_only_layers)
    return [sparse if layer in layers else gated_mlp(config) for layer in range(count)]
