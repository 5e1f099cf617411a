"""Phi-3: Llama with fused matrices, partial rotary and a sliding window."""

from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, windowed
from baton.models.rope_config import read_ropes
from baton.models.traits import DecoderSpec


def phi3(config: Any) -> DecoderSpec:
    mixers = windowed(config, attention(config, qkv="qkv_proj"), by_layer=False)
    mlp = gated_mlp(config, gate="gate_up_proj", up="gate_up_proj")
    return decoder(config, mixers, mlp, ropes=read_ropes(config, partial=True))
