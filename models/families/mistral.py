"""Mistral, which is Llama with sliding windows, its later forms, and Mixtral, with experts."""

from typing import Any

from baton.models.families.common import attention, decoder, experts, gated_mlp, windowed
from baton.models.traits import AttentionSpec, DecoderSpec, Temperature
from baton.proto.errors import SetupError


def mistral(config: Any) -> DecoderSpec:
    """The spec of Mistral, and of Ministral, in which only some layers have a window."""
    return decoder(config, windowed(config, _attention(config)), gated_mlp(config))


def ministral3(config: Any) -> DecoderSpec:
    """The spec of Ministral 3, whose queries grow with the position, as Llama 4's do."""
    rope = config.rope_parameters
    growth = Temperature(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    mixers = windowed(config, attention(config, temperature=growth), by_layer=False)
    return decoder(config, mixers, gated_mlp(config))


def mixtral(config: Any) -> DecoderSpec:
    names = {"name": "block_sparse_moe", "gate": "w1", "up": "w3", "down": "w2"}
    mlp = experts(config, intermediate_size=config.intermediate_size, renormalize=True, **names)
    return decoder(config, windowed(config, _attention(config), by_layer=False), mlp)


def _attention(config: Any) -> AttentionSpec:
    if config.rope_parameters.get("llama_4_scaling_beta"):
        raise SetupError(f"llama_4_scaling_beta is not supported in {config.model_type}")
    return attention(config)
