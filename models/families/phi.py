"""Phi 1, 1.5 and 2: attention beside the MLP under one LayerNorm, and biases throughout."""

from typing import Any

from baton.models.families.common import attention, decoder, plain_mlp, require
from baton.models.rope_config import read_ropes
from baton.models.traits import DecoderSpec, Names, NormSpec


def phi(config: Any) -> DecoderSpec:
    require(config, qk_layernorm=False)
    return decoder(
        config,
        attention(config, bias=True, output="dense"),
        plain_mlp(config.intermediate_size, config.hidden_act, "fc1", "fc2", bias=True),
        norm=NormSpec("layer", config.layer_norm_eps),
        ropes=read_ropes(config, partial=True),
        names=Names(final_norm="final_layernorm", mlp_norm="input_layernorm"),
        parallel=True,
        head_bias=True,
    )
