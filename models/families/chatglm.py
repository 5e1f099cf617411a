"""ChatGLM 2 and 3, and GLM-4 as first published: fused matrices, and RoPE on half of each head."""

from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, require
from baton.models.rope_config import read_ropes
from baton.models.traits import DecoderSpec, Names

_NAMES = Names(
    body=("transformer",),
    head=("transformer.output_layer",),
    embedding="embedding.word_embeddings",
    layers="encoder.layers",
    final_norm="encoder.final_layernorm",
)


def chatglm(config: Any) -> DecoderSpec:
    # The first ChatGLM, GLM-4V, P-tuning and the makers' own quantisation share the model type.
    require(config, position_encoding_2d=False, vision_config=None)
    require(config, pre_seq_len=None, quantization_bit=0)
    require(config, multi_query_attention=True, add_bias_linear=False, rmsnorm=True)
    require(config, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
    mixer = attention(
        config,
        num_kv_heads=config.multi_query_group_num,
        interleaved_rope=True,
        qkv_bias=config.add_qkv_bias,
        name="self_attention",
        qkv="query_key_value",
        output="dense",
    )
    mlp = gated_mlp(config, gate="dense_h_to_4h", up="dense_h_to_4h", down="dense_4h_to_h")
    config.rope_parameters = _rope(config) | {"partial_rotary_factor": 0.5}
    return decoder(config, mixer, mlp, ropes=read_ropes(config, partial=True), names=_NAMES)


def _rope(config: Any) -> dict[str, Any]:
    """The RoPE parameters that `rope_ratio` stands for.

    ChatGLM2-32k divides positions by it. Later models multiply the base by it, and have 50 or more.
    """
    if 1 < (ratio := float(config.rope_ratio)) <= 16 and config.max_position_embeddings == 32768:
        return {"rope_type": "linear", "rope_theta": 1e4, "factor": ratio}
    return {"rope_type": "default", "rope_theta": 1e4 * ratio}
