"""GPT-2, with learned positions and LayerNorm, and GPT-BigCode and GPT-J, which keep its names."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import attention, decoder, plain_mlp, plain_rope, require
from baton.models.traits import DecoderSpec, DenseMlpSpec, Names, NormSpec

NAMES = Names(
    body=("transformer", ""),
    embedding="wte",
    layers="h",
    final_norm="ln_f",
    mixer_norm="ln_1",
    mlp_norm="ln_2",
)


def gpt2(config: Any) -> DecoderSpec:
    require(config, scale_attn_by_inverse_layer_idx=False)
    return replace(_with_learned_positions(config), transposed=True)


def gpt_bigcode(config: Any) -> DecoderSpec:
    kv_heads = 1 if config.multi_query else config.n_head
    return _with_learned_positions(config, num_kv_heads=kv_heads, grouped_qkv=True)


def gptj(config: Any) -> DecoderSpec:
    """Attention beside the MLP under one norm, and RoPE on the start of each head."""
    mixer = attention(config, interleaved_rope=True, name="attn", output="out_proj")
    return decoder(
        config,
        mixer,
        _mlp(config, "fc_in", "fc_out"),
        norm=NormSpec("layer", config.layer_norm_epsilon),
        ropes=plain_rope(10_000, config.rotary_dim / mixer.head_dim),
        names=replace(NAMES, mlp_norm="ln_1"),
        parallel=True,
        head_bias=True,
    )


def _with_learned_positions(config: Any, **heads: Any) -> DecoderSpec:
    require(config, add_cross_attention=False)
    scale = None if config.scale_attn_weights else 1
    return decoder(
        config,
        attention(config, True, scale=scale, name="attn", qkv="c_attn", output="c_proj", **heads),
        _mlp(config, "c_fc", "c_proj"),
        norm=NormSpec("layer", config.layer_norm_epsilon),
        ropes={},
        names=replace(NAMES, positions="wpe"),
    )


def _mlp(config: Any, up: str, down: str) -> DenseMlpSpec:
    size = config.n_inner or 4 * config.n_embd
    return plain_mlp(size, config.activation_function, up, down, bias=True)
