"""Nemotron-H and Nemotron 3. A layer is one block alone: Mamba-2, attention, an MLP or experts."""

from dataclasses import dataclass, replace
from typing import Any

from baton.models.families.common import (
    activation,
    attention,
    decoder,
    experts,
    grouped_sigmoid_router,
    plain_mlp,
    require,
    require_if_given,
)
from baton.models.families.mamba import BACKBONE
from baton.models.families.mamba2 import Mamba2Spec
from baton.models.traits import (
    BlockSpec,
    DecoderSpec,
    DenseMlpSpec,
    ExpertsSpec,
    LatentExpertsSpec,
    MtpSpec,
    NormSpec,
    Shapes,
)


@dataclass(frozen=True, kw_only=True)
class MlpOnlySpec(BlockSpec):
    """Takes the mixer's place in a layer that has only an MLP."""

    implementation = "baton.models.mixers.mlp_only:MlpOnly"

    mlp: BlockSpec
    name: str = ""

    def projections(self, hidden_size: int) -> Shapes:
        return self.mlp.projections(hidden_size)

    def parameters(self, hidden_size: int, active: bool) -> int:
        return self.mlp.parameters(hidden_size, active)


def nemotron_h(config: Any) -> DecoderSpec:
    require(config, mamba_hidden_act="silu", attention_bias=False, sliding_window=None)
    require_if_given(config, attention_head_dim=config.head_dim)
    return decoder(
        config,
        [block(config, kind) for kind in config.layers_block_type],
        None,
        norm=NormSpec("rms", config.layer_norm_epsilon),
        ropes={},
        fits_float16=not config.residual_in_fp32,
        names=BACKBONE,
        mtp=_mtp(config),
    )


def _mtp(config: Any) -> MtpSpec | None:
    """Nemotron 3's head is stored as two layers: attention, then experts."""
    if not config.num_nextn_predict_layers:
        return None
    if list(config.mtp_layers_block_type) not in (["full_attention", "moe"], ["attention", "moe"]):
        return None
    return MtpSpec(
        mixer=attention(config, name="0.mixer", first_key=1),
        mlp=replace(_experts(config), name="1.mixer"),
        roots=("mtp.layers",),
        token_norm="0.enorm",
        state_norm="0.hnorm",
        projection="0.eh_proj",
        final_norm="1.final_layernorm",
        mixer_norm="0.norm",
        mlp_norm="1.norm",
    )


def block(config: Any, kind: str) -> BlockSpec:
    """The block of a layer whose type is `kind`."""
    if kind == "full_attention":
        return attention(config, name="mixer")
    if kind == "mlp":
        return MlpOnlySpec(mlp=_mlp(config, "mixer", config.intermediate_size))
    if kind == "moe":
        return MlpOnlySpec(mlp=_experts(config))
    return Mamba2Spec(
        name="mixer",
        num_heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        num_groups=config.n_groups,
        state_size=config.ssm_state_size,
        conv_kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        norm_eps=config.layer_norm_epsilon,
        time_step_limit=tuple(config.time_step_limit),
    )


def _mlp(config: Any, name: str, size: int) -> DenseMlpSpec:
    function, bias = config.mlp_hidden_act, config.mlp_bias
    return plain_mlp(size, function, "up_proj", "down_proj", name=name, bias=bias)


def _experts(config: Any) -> ExpertsSpec:
    require(config, n_shared_experts=1)
    latent = None
    if size := config.moe_latent_size:
        latent = LatentExpertsSpec(
            size=size, down="fc1_latent_proj", up="fc2_latent_proj", bias=config.mlp_bias
        )
    return experts(
        config,
        name="mixer",
        num_experts=config.n_routed_experts,
        intermediate_size=config.moe_intermediate_size,
        activation=activation(config.mlp_hidden_act),
        gate="",
        stacked=("up_proj", "down_proj"),
        router=grouped_sigmoid_router(config),
        renormalize=config.norm_topk_prob,
        shared=_mlp(config, "shared_experts", config.moe_shared_expert_intermediate_size),
        latent=latent,
    )
