"""OPT: learned positions and LayerNorm."""

from dataclasses import dataclass, fields, replace
from typing import Any

from baton.models.families.common import attention, decoder, plain_mlp, require
from baton.models.traits import DecoderSpec, Names, NormSpec, Shapes

_NAMES = Names(
    body=("model.decoder", "decoder"),
    positions="embed_positions",
    final_norm="final_layer_norm",
    mixer_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
)


@dataclass(frozen=True, kw_only=True)
class PostNormSpec(DecoderSpec):
    """OPT-350m, whose norms follow the residual adds, and whose embeddings are narrower."""

    implementation = "baton.models.post_norm:PostNormDecoder"

    @property
    def embedding_size(self) -> int:
        return int(self.config.word_embed_proj_dim)

    def projections(self, layer: int) -> Shapes:
        if layer >= 0:
            return super().projections(layer)
        wide, narrow = self.hidden_size, self.embedding_size
        return {"project_in": (wide, narrow), "project_out": (narrow, wide)}


def opt(config: Any) -> DecoderSpec:
    is_350m = not config.do_layer_norm_before and config.word_embed_proj_dim != config.hidden_size
    if not is_350m:
        require(config, do_layer_norm_before=True, word_embed_proj_dim=config.hidden_size)
    require(config, layer_norm_elementwise_affine=True, _remove_final_layer_norm=False)
    bias = config.enable_bias
    spec = decoder(
        config,
        attention(config, bias=bias, output="out_proj"),
        plain_mlp(config.ffn_dim, config.activation_function, "fc1", "fc2", bias=bias, name=""),
        norm=NormSpec("layer", 1e-5),
        ropes={},
        names=_NAMES,
        first_position=2,
    )
    if not is_350m:
        return spec
    names = replace(_NAMES, final_norm=f"layers.{spec.layers - 1}.final_layer_norm")
    traits = {each.name: getattr(spec, each.name) for each in fields(spec)}
    return replace(PostNormSpec(**traits), names=names)
