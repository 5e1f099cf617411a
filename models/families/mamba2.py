"""Mamba-2, which has only state-space mixers, and Bamba, which has attention among them."""

from dataclasses import dataclass
from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, require
from baton.models.rope_config import read_ropes
from baton.models.traits import BlockSpec, DecoderSpec, Names, NormSpec, Shapes
from baton.proto.errors import SetupError

_CONTEXT = 131_072  # the model has no limit of its own, but a row on the device holds every token


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(BlockSpec):
    implementation = "baton.models.mixers.mamba2:Mamba2"

    num_heads: int
    head_dim: int
    num_groups: int  # the heads of a group share B and C, and are normalised together
    state_size: int
    conv_kernel: int
    conv_bias: bool
    bias: bool  # of both projections
    norm_eps: float
    time_step_limit: tuple[float, ...]

    def __post_init__(self) -> None:
        if self.num_heads % self.num_groups:
            raise SetupError(f"{self.num_heads} Mamba heads do not form {self.num_groups} groups")
        if self.conv_kernel < 2:
            raise SetupError(f"a convolution kernel of {self.conv_kernel} is not supported")

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def conv_size(self) -> int:
        return self.inner_size + 2 * self.num_groups * self.state_size

    def projections(self, hidden_size: int) -> Shapes:
        return {}

    def parameters(self, hidden_size: int, active: bool) -> int:
        return hidden_size * (2 * self.inner_size + self.conv_size + self.num_heads)


def mamba2(config: Any) -> DecoderSpec:
    require(config, hidden_act="silu")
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
    return decoder(
        config,
        mixer,
        None,
        norm=NormSpec("rms", config.layer_norm_epsilon),
        ropes={},
        max_positions=_CONTEXT,
        fits_float16=not config.residual_in_fp32,  # the residual is kept in the model's type
        names=Names(
            body=("backbone", ""), embedding="embeddings", mixer_norm="norm", final_norm="norm_f"
        ),
    )


def bamba(config: Any) -> DecoderSpec:
    require(config, hidden_act="silu")
    mixers = {
        "full_attention": attention(config, bias=config.attention_bias),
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
    return decoder(
        config,
        [mixers[kind] for kind in config.layers_block_type],
        gated_mlp(config, name="feed_forward", bias=config.mlp_bias),
        ropes=read_ropes(config, partial=True),
        names=Names(mlp_norm="pre_ff_layernorm", final_norm="final_layernorm"),
    )
