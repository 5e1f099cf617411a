"""GPT-NeoX, Falcon and BLOOM, which keep the names and the fused QKV of Megatron-LM."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import alibi_slopes, attention, decoder, plain_mlp, require
from baton.models.rope_config import read_ropes
from baton.models.traits import AttentionSpec, DecoderSpec, DenseMlpSpec, Names, NormSpec

_NAMES = Names(body=("transformer", ""), embedding="word_embeddings", layers="h", final_norm="ln_f")
_BLOOM_CONTEXT = 2048  # its training length, which its config need not state


def gpt_neox(config: Any) -> DecoderSpec:
    return decoder(
        config,
        _fused_attention(config, config.attention_bias, name="attention"),
        _mlp(config.intermediate_size, config.hidden_act, bias=True),
        norm=NormSpec("layer", config.layer_norm_eps),
        ropes=read_ropes(config, partial=True),
        names=Names(
            body=("gpt_neox", ""),
            head=("embed_out", "lm_head"),
            embedding="embed_in",
            final_norm="final_layer_norm",
        ),
        parallel=config.use_parallel_residual,
    )


def falcon(config: Any) -> DecoderSpec:
    names = replace(_NAMES, mlp_norm="input_layernorm") if config.parallel_attn else _NAMES
    if config.new_decoder_architecture:
        require(config, parallel_attn=True)
        if config.num_ln_in_parallel_attn != 1:
            names = replace(names, mixer_norm="ln_attn", mlp_norm="ln_mlp")
    is_multi_query = config.multi_query and not config.new_decoder_architecture
    kv_heads = 1 if is_multi_query else config.num_kv_heads
    # Falcon-RW adds ALiBi's biases to the scores before it scales them.
    slopes = alibi_slopes(config.num_attention_heads) if config.alibi else ()
    slopes = tuple(slope * config.head_dim**-0.5 for slope in slopes)
    return decoder(
        config,
        _fused_attention(config, config.bias, num_kv_heads=kv_heads, alibi=slopes),
        _mlp(config.ffn_hidden_size, config.activation, config.bias),
        norm=NormSpec("layer", config.layer_norm_epsilon),
        ropes={} if config.alibi else read_ropes(config),
        names=names,
        parallel=config.parallel_attn,
    )


def bloom(config: Any) -> DecoderSpec:
    require(config, apply_residual_connection_post_layernorm=False, slow_but_exact=False)
    return decoder(
        config,
        _fused_attention(config, bias=True, alibi=alibi_slopes(config.num_attention_heads)),
        _mlp(4 * config.hidden_size, "gelu_pytorch_tanh", bias=True),
        norm=NormSpec("layer", config.layer_norm_epsilon),
        ropes={},
        max_positions=getattr(config, "seq_length", None) or _BLOOM_CONTEXT,
        names=replace(_NAMES, embedding_norm="word_embeddings_layernorm"),
    )


def _fused_attention(
    config: Any, bias: bool, name: str = "self_attention", **traits: Any
) -> AttentionSpec:
    layout = {"name": name, "qkv": "query_key_value", "grouped_qkv": True, "output": "dense"}
    return attention(config, bias, **layout, **traits)


def _mlp(size: int, function: str, bias: bool) -> DenseMlpSpec:
    return plain_mlp(size, function, "dense_h_to_4h", "dense_4h_to_h", bias=bias)
