"""OPT: learned positions and LayerNorm."""

from typing import Any

from baton.models.families.common import attention, decoder, plain_mlp, require
from baton.models.traits import DecoderSpec, Names, NormSpec

_NAMES = Names(
    body=("model.decoder", "decoder"),
    positions="embed_positions",
    final_norm="final_layer_norm",
    mixer_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
)


def opt(config: Any) -> DecoderSpec:
    require(config, do_layer_norm_before=True, word_embed_proj_dim=config.hidden_size)
    require(config, layer_norm_elementwise_affine=True, _remove_final_layer_norm=False)
    bias = config.enable_bias
    return decoder(
        config,
        attention(config, bias=bias, output="out_proj"),
        plain_mlp(config.ffn_dim, config.activation_function, "fc1", "fc2", bias=bias, name=""),
        norm=NormSpec("layer", 1e-5),
        ropes={},
        names=_NAMES,
        first_position=2,
    )
