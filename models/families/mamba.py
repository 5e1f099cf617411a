"""Mamba and FalconMamba, which have only Mamba mixers, and Jamba, which has attention too."""

from dataclasses import dataclass
from typing import Any

from baton.models.families.common import (
    attention,
    decoder,
    experts,
    gated_mlp,
    require,
    require_if_given,
)
from baton.models.traits import BlockSpec, DecoderSpec, Names, NormSpec, RouterSpec, Shapes
from baton.proto.errors import SetupError

# Where the first Mamba's code kept its modules. Models of its lineage still do.
BACKBONE = Names(
    body=("backbone", "model", ""), embedding="embeddings", mixer_norm="norm", final_norm="norm_f"
)
_CONTEXT = 131_072  # the model has no limit of its own, but a row on the device holds every token


@dataclass(frozen=True, kw_only=True)
class StateSpaceSpec(BlockSpec):
    """What both versions of the Mamba mixer have."""

    state_size: int  # values that each channel remembers
    conv_kernel: int
    conv_bias: bool
    bias: bool  # of in_proj and out_proj

    def __post_init__(self) -> None:
        if not 2 <= self.conv_kernel <= 8:
            raise SetupError(f"a convolution kernel of {self.conv_kernel} is not supported")


@dataclass(frozen=True, kw_only=True)
class MambaSpec(StateSpaceSpec):
    implementation = "baton.models.mixers.mamba:Mamba"

    inner_size: int
    time_step_rank: int
    norm_eps: float | None = None  # if set, the time steps, B and C each go through an RMSNorm
    norm_gains: bool = False  # True if those norms have weights

    def projections(self, hidden_size: int) -> Shapes:
        inner, rank = self.inner_size, self.time_step_rank
        return {
            self.path("in_proj"): (2 * inner, hidden_size),
            self.path("x_proj"): (rank + 2 * self.state_size, inner),
            self.path("dt_proj"): (inner, rank),
            self.path("out_proj"): (hidden_size, inner),
        }


def mamba(config: Any, norm_eps: float | None = None) -> DecoderSpec:
    mixer = MambaSpec(
        name="mixer",
        inner_size=config.intermediate_size,  # FalconMamba's config has another `expand`
        time_step_rank=int(config.time_step_rank),
        state_size=config.state_size,
        conv_kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        norm_eps=norm_eps,
    )
    return mixers_only(config, mixer)


def falcon_mamba(config: Any) -> DecoderSpec:
    return mamba(config, config.mixer_rms_eps)


def mixers_only(config: Any, mixer: StateSpaceSpec) -> DecoderSpec:
    """A stack of one mixer, with no attention and no MLPs."""
    require(config, hidden_act="silu")
    require_if_given(config, rms_norm=True)
    return decoder(
        config,
        mixer,
        None,
        norm=NormSpec("rms", config.layer_norm_epsilon),
        ropes={},
        max_positions=_CONTEXT,
        fits_float16=not config.residual_in_fp32,  # the residual is kept in the model's type
        names=BACKBONE,
    )


def jamba(config: Any) -> DecoderSpec:
    require(config, hidden_act="silu")
    require_if_given(config, sliding_window=None)
    mixers = {
        "attention": attention(config),
        "mamba": MambaSpec(
            name="mamba",
            inner_size=config.mamba_expand * config.hidden_size,
            time_step_rank=config.mamba_dt_rank,
            state_size=config.mamba_d_state,
            conv_kernel=config.mamba_d_conv,
            conv_bias=config.mamba_conv_bias,
            bias=config.mamba_proj_bias,
            norm_eps=config.rms_norm_eps,
            norm_gains=True,
        ),
    }

    def mlp(num_experts: int) -> BlockSpec:
        if num_experts == 1:
            return gated_mlp(config, name="feed_forward")
        return experts(
            config,
            name="feed_forward",
            router=RouterSpec(name="router"),
            intermediate_size=config.intermediate_size,
            renormalize=False,
        )

    return decoder(
        config,
        [mixers[kind] for kind in config.layers_block_type],
        [mlp(count) for count in config.layers_num_experts],
        ropes={},
        names=Names(mlp_norm="pre_ff_layernorm", final_norm="final_layernorm"),
    )
