"""Granite: Llama with multipliers of its embeddings, scores, residuals and logits."""

from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp
from baton.models.traits import DecoderSpec


def granite(config: Any) -> DecoderSpec:
    return decoder(
        config,
        attention(config, bias=config.attention_bias, scale=config.attention_multiplier),
        gated_mlp(config, bias=config.mlp_bias),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
