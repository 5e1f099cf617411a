"""Mamba-2, which has only its own mixers, and Bamba and Granite 4, which have attention too."""

from dataclasses import dataclass
from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, require
from baton.models.families.granite import granite_experts
from baton.models.families.mamba import StateSpaceSpec, mixers_only
from baton.models.rope_config import read_ropes
from baton.models.traits import AttentionSpec, BlockSpec, DecoderSpec, Names, Shapes
from baton.proto.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(StateSpaceSpec):
    implementation = "baton.models.mixers.mamba2:Mamba2"

    num_heads: int
    head_dim: int
    num_groups: int  # the heads of a group share B and C, and are normalised together
    norm_eps: float
    time_step_limit: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_heads % self.num_groups:
            raise SetupError(f"{self.num_heads} Mamba heads do not form {self.num_groups} groups")

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_size(self) -> int:
        return self.inner_size + 2 * self.num_groups * self.state_size

    def projections(self, hidden_size: int) -> Shapes:
        return {
            self.path("in_proj"): (self.inner_size + self.conv_size + self.num_heads, hidden_size),
            self.path("out_proj"): (hidden_size, self.inner_size),
        }


def mamba2(config: Any) -> DecoderSpec:
    mixer = Mamba2Spec(
        name="mixer",
        num_heads=config.num_heads,
        head_dim=config.head_dim,
        num_groups=config.n_groups,
        state_size=config.state_size,
        conv_kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        norm_eps=config.layer_norm_epsilon,
        time_step_limit=tuple(config.time_step_limit),
    )
    return mixers_only(config, mixer)


def bamba(config: Any) -> DecoderSpec:
    return decoder(
        config,
        _hybrid_mixers(config, attention(config, bias=config.attention_bias)),
        gated_mlp(config, name="feed_forward", bias=config.mlp_bias),
        ropes=read_ropes(config, partial=True),
        names=Names(mlp_norm="pre_ff_layernorm", final_norm="final_layernorm"),
    )


def granitemoehybrid(config: Any) -> DecoderSpec:
    """Granite 4. Its smaller models have no experts, and some have no Mamba-2 layers."""
    if (positions := config.position_embedding_type) not in ("rope", "nope", None):
        raise SetupError(f"position_embedding_type {positions} is not supported, only rope or nope")
    own = attention(config, bias=config.attention_bias, scale=config.attention_multiplier)
    return decoder(
        config,
        _hybrid_mixers(config, own),
        granite_experts(config, config.shared_intermediate_size),
        ropes=read_ropes(config) if positions == "rope" else {},
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _hybrid_mixers(config: Any, full_attention: AttentionSpec) -> list[BlockSpec]:
    """Each layer's mixer, from the config keys that Bamba and Granite 4 share."""
    require(config, hidden_act="silu")
    mixers = {
        "full_attention": full_attention,
        "linear_attention": Mamba2Spec(
            name="mamba",
            num_heads=config.mamba_n_heads,
            head_dim=config.mamba_d_head,
            num_groups=config.mamba_n_groups,
            state_size=config.mamba_d_state,
            conv_kernel=config.mamba_d_conv,
            conv_bias=config.mamba_conv_bias,
            bias=config.mamba_proj_bias,
            norm_eps=config.rms_norm_eps,
            time_step_limit=tuple(config.time_step_limit),
        ),
    }
    return [mixers[kind] for kind in config.layers_block_type]
