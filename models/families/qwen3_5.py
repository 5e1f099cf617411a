"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import dataclass, replace
from typing import Any

from baton.models.families.common import attention, decoder, gated_mlp, require
from baton.models.families.qwen import experts_by_layer, with_shared_expert
from baton.models.rope_config import read_ropes
from baton.models.traits import (
    BlockSpec,
    DecoderSpec,
    MtpSpec,
    Names,
    NormSpec,
    Shapes,
)
from baton.proto.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec(BlockSpec):
    implementation = "baton.models.mixers.gated_delta:GatedDelta"

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    norm_eps: float
    interleaved: bool  # the input projections are two matrices, each stored key head by key head
    name: str = "linear_attn"

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise SetupError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        if not {self.key_dim, self.value_dim} <= {16, 32, 64, 128}:
            raise SetupError("DeltaNet heads must have a size of 16, 32, 64 or 128")
        if not 2 <= self.conv_kernel <= 8:
            raise SetupError(f"a convolution kernel of {self.conv_kernel} is not supported")

    @property
    def group(self) -> int:
        """The number of value heads that share a query and a key."""
        return self.num_value_heads // self.num_key_heads

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def conv_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.value_size

    def projections(self, hidden_size: int) -> Shapes:
        heads = self.num_value_heads
        widths = {"qkv": self.conv_size, "z": self.value_size, "b": heads, "a": heads}
        if self.interleaved:
            widths = {"qkvz": self.conv_size + self.value_size, "ba": 2 * heads}
        shapes = {self.path(f"in_proj_{x}"): (width, hidden_size) for x, width in widths.items()}
        return shapes | {self.path("out_proj"): (hidden_size, self.value_size)}


def qwen3_next(config: Any) -> DecoderSpec:
    mlps = experts_by_layer(config, with_shared_expert(config, config.norm_topk_prob))
    return _hybrid(config, mlps, interleaved=True)


def qwen3_5(config: Any) -> DecoderSpec:
    """The text model, alone or beside a vision tower. For text, M-RoPE is plain RoPE."""
    return _hybrid(config, gated_mlp(config), interleaved=False)


def qwen3_5_moe(config: Any) -> DecoderSpec:
    if getattr(config, "mlp_only_layers", None):
        require(config, mlp_only_layers=[])
    return _hybrid(config, with_shared_expert(config, renormalize=True), interleaved=False)


def _hybrid(config: Any, mlps: BlockSpec | list[BlockSpec], interleaved: bool) -> DecoderSpec:
    require(config, hidden_act="silu")
    # Published configs have these keys, and transformers does not read them.
    for name, known in (("attn_output_gate", [True]), ("output_gate_type", ["swish", "silu"])):
        if getattr(config, name, known[0]) not in known:
            require(config, **{name: known[0]})
    norm = NormSpec("rms_plus_one", config.rms_norm_eps)
    full = attention(config, config.attention_bias, qk_norm=norm, output_gate=True)
    mixers = {
        "full_attention": full,
        "linear_attention": GatedDeltaSpec(
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_kernel=config.linear_conv_kernel_dim,
            norm_eps=config.rms_norm_eps,
            interleaved=interleaved,
        ),
    }
    return decoder(
        config,
        [mixers[kind] for kind in config.layer_types],
        mlps,
        norm=norm,
        ropes=read_ropes(config, partial=True),
        names=Names(body=("model", "model.language_model", "language_model", "")),
        mtp=_mtp(config, replace(full, first_key=1), mlps[0] if isinstance(mlps, list) else mlps),
    )


def _mtp(config: Any, mixer: BlockSpec, mlp: BlockSpec) -> MtpSpec | None:
    """The spec of the MTP head, if any. Qwen3-Next has one that its config does not announce."""
    count = getattr(config, "mtp_num_hidden_layers", config.model_type == "qwen3_next")
    if not count or getattr(config, "mtp_use_dedicated_embeddings", False):
        return None
    return MtpSpec(
        mixer=mixer,
        mlp=mlp,
        roots=("mtp",),
        token_norm="pre_fc_norm_embedding",
        state_norm="pre_fc_norm_hidden",
        projection="fc",
        final_norm="norm",
        layer="layers.0",
    )
