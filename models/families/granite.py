"""Granite: Llama with multipliers of its embeddings, scores, residuals and logits."""

from typing import Any

from baton.models.families.common import activation, attention, decoder, experts, gated_mlp
from baton.models.traits import BlockSpec, DecoderSpec, DenseMlpSpec, RouterSpec


def granite(config: Any) -> DecoderSpec:
    return _granite(config, gated_mlp(config, bias=config.mlp_bias))


def granitemoe(config: Any) -> DecoderSpec:
    return _granite(config, granite_experts(config, 0))


def granitemoeshared(config: Any) -> DecoderSpec:
    return _granite(config, granite_experts(config, config.shared_intermediate_size))


def granite_experts(config: Any, shared_size: int) -> BlockSpec:
    """A layer's experts and the shared MLP beside them. Either may be absent."""
    shared = DenseMlpSpec(
        name="shared_mlp",
        intermediate_size=shared_size,
        activation=activation(config.hidden_act),
        gate="input_linear",
        up="input_linear",
        down="output_linear",
    )
    if shared_size and not config.num_local_experts:
        return shared
    return experts(
        config,
        name="",
        num_experts=config.num_local_experts,
        intermediate_size=config.intermediate_size,
        renormalize=True,
        router=RouterSpec(name="block_sparse_moe.router.layer"),
        shared=shared if shared_size else None,
        experts="block_sparse_moe",
        stacked=("input_linear.weight", "output_linear.weight"),
    )


def _granite(config: Any, mlp: BlockSpec) -> DecoderSpec:
    return decoder(
        config,
        attention(config, bias=config.attention_bias, scale=config.attention_multiplier),
        mlp,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
