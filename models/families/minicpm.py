"""MiniCPM 1, 2 and 4: Llama with multipliers of its embeddings, residuals and logits."""

from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, require
from baton.models.traits import DecoderSpec


def minicpm(config: Any) -> DecoderSpec:
    require(config, num_experts=0, sparse_config=None, qk_norm=False)
    return decoder(
        config,
        attention(config, bias=config.attention_bias),
        gated_mlp(config),
        embedding_scale=config.scale_emb,
        residual_scale=config.scale_depth / config.num_hidden_layers**0.5,
        logit_scale=config.dim_model_base / config.hidden_size,
    )
