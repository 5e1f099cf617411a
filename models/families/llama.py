"""Llama: RMSNorm, RoPE, grouped-query attention and a gated MLP."""

from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp
from baton.models.traits import DecoderSpec


def llama(config: Any) -> DecoderSpec:
    mixer = attention(config, bias=config.attention_bias)
    return decoder(config, mixer, gated_mlp(config, bias=config.mlp_bias))
