"""GPT-2: learned positions, LayerNorm, and matrices that are stored transposed."""

from typing import Any

from baton.models.families.common import attention, decoder, plain_mlp, require
from baton.models.traits import DecoderSpec, Names, NormSpec

_NAMES = Names(
    body=("transformer", ""),
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    mixer_norm="ln_1",
    mlp_norm="ln_2",
)


def gpt2(config: Any) -> DecoderSpec:
    require(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    scale, size = None if config.scale_attn_weights else 1, config.n_inner or 4 * config.n_embd
    return decoder(
        config,
        attention(config, bias=True, scale=scale, name="attn", qkv="c_attn", output="c_proj"),
        plain_mlp(size, config.activation_function, "c_fc", "c_proj", bias=True),
        norm=NormSpec("layer", config.layer_norm_epsilon),
        ropes={},
        names=_NAMES,
        transposed=True,
    )
