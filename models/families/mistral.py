"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from typing import Any

from baton.models.families.common import attention, decoder, experts, gated_mlp, windowed
from baton.models.traits import DecoderSpec


def mistral(config: Any) -> DecoderSpec:
    return decoder(config, windowed(config, attention(config)), gated_mlp(config))


def mixtral(config: Any) -> DecoderSpec:
    names = {"name": "block_sparse_moe", "gate": "w1", "up": "w3", "down": "w2"}
    mlp = experts(config, intermediate_size=config.intermediate_size, renormalize=True, **names)
    return decoder(config, windowed(config, attention(config), by_layer=False), mlp)
