"""GLM-4, with four norms a layer, and GLM-4.5 to 4.7, with DeepSeek's kind of experts."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import (
    attention,
    decoder,
    experts,
    gated_mlp,
    grouped_sigmoid_router,
    next_layer_mtp,
    rms_norm,
)
from baton.models.rope_config import read_ropes
from baton.models.traits import DecoderSpec, Names


def glm4(config: Any) -> DecoderSpec:
    return dense_glm4(config, config.attention_bias)


def dense_glm4(config: Any, qkv_bias: bool) -> DecoderSpec:
    names = Names(
        mixer_output_norm="post_self_attn_layernorm", mlp_output_norm="post_mlp_layernorm"
    )
    return decoder(
        config,
        attention(config, qkv_bias=qkv_bias, interleaved_rope=True),
        gated_mlp(config, gate="gate_up_proj", up="gate_up_proj"),
        ropes=read_ropes(config, partial=True),
        names=names,
    )


def glm4_moe(config: Any) -> DecoderSpec:
    qk_norm = rms_norm(config) if getattr(config, "use_qk_norm", False) else None
    dense, size = gated_mlp(config), config.moe_intermediate_size
    shared = replace(dense, name="shared_experts", intermediate_size=size * config.n_shared_experts)
    sparse = experts(
        config,
        num_experts=config.n_routed_experts,
        intermediate_size=size,
        renormalize=config.norm_topk_prob,
        router=grouped_sigmoid_router(config),
        shared=shared if config.n_shared_experts else None,
    )
    layers = range(config.num_hidden_layers)
    mixer = attention(config, qkv_bias=config.attention_bias, qk_norm=qk_norm)
    return decoder(
        config,
        mixer,
        [dense if layer < config.first_k_dense_replace else sparse for layer in layers],
        mtp=next_layer_mtp(config, replace(mixer, first_key=1), sparse),
        ropes=read_ropes(config, partial=True),
    )
