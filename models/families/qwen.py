"""Qwen 2, with biased queries, keys and values, and Qwen 3, with QK-norm and maybe experts."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import attention, decoder, experts, gated_mlp, rms_norm, windowed
from baton.models.traits import DecoderSpec


def qwen2(config: Any) -> DecoderSpec:
    return decoder(config, windowed(config, attention(config, qkv_bias=True)), gated_mlp(config))


def qwen3(config: Any) -> DecoderSpec:
    mixer = attention(config, bias=config.attention_bias, qk_norm=rms_norm(config))
    return decoder(config, windowed(config, mixer), gated_mlp(config))


def qwen3_moe(config: Any) -> DecoderSpec:
    size, step = config.moe_intermediate_size, config.decoder_sparse_step
    sparse = experts(config, intermediate_size=size, renormalize=config.norm_topk_prob)
    dense = qwen3(config)
    layers = set(range(step - 1, dense.layers, step)) - set(config.mlp_only_layers)
    mlps = (sparse if layer in layers else mlp for layer, mlp in enumerate(dense.mlps))
    return replace(dense, mlps=tuple(mlps))
