"""Gemma 4: two head sizes, and perhaps shared KV, per-layer embeddings or experts."""

from dataclasses import dataclass, replace
from typing import Any

from baton.models.families.common import activation, attention, experts, require, rms_norm, windowed
from baton.models.families.gemma import NAMES
from baton.models.rope_config import Ropes, read_ropes
from baton.models.towers.spec import TowerSpec
from baton.models.traits import (
    AttentionSpec,
    DecoderSpec,
    DenseMlpSpec,
    ExpertsSpec,
    RouterSpec,
    Shapes,
)
from baton.proto.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(DecoderSpec):
    implementation = "baton.models.gemma4:Gemma4"

    mixers: tuple[AttentionSpec, ...]
    mlps: tuple[DenseMlpSpec, ...]
    experts: ExpertsSpec | None  # beside the MLP of every layer
    per_layer_size: int  # the width of a token's own embedding in each layer; 0 is none

    @property
    def kv_layers(self) -> int:
        """The number of layers that store KV. They come first, and the others read theirs."""
        return sum(mixer.kv_layer is None for mixer in self.mixers)

    def mixture(self, layer: int) -> ExpertsSpec | None:
        return self.experts

    def projections(self, layer: int) -> Shapes:
        hidden, size = self.hidden_size, self.per_layer_size
        if layer < 0:
            return {"per_layer_model_projection": (self.layers * size, hidden)} if size else {}
        # Published layers that read another's KV have k_proj and v_proj too, and so may adapters.
        shapes = replace(self.mixers[layer], kv_layer=None).projections(hidden)
        shapes |= super().projections(layer)
        shapes |= self.experts.projections(hidden) if self.experts else {}
        if size:
            shapes["per_layer_input_gate"] = size, hidden
            shapes["per_layer_projection"] = hidden, size
        return shapes

    def layer_parameters(self, active: bool) -> int:
        routed = self.experts.parameters(self.hidden_size, active) if self.experts else 0
        per_layer = 3 * self.hidden_size * self.per_layer_size
        return super().layer_parameters(active) + self.layers * (routed + per_layer)

    @property
    def active_parameter_count(self) -> int:
        return super().active_parameter_count - self._per_layer_table

    @property
    def _table_parameters(self) -> int:
        return super()._table_parameters + self._per_layer_table

    @property
    def _per_layer_table(self) -> int:
        return self.vocab_size * self.layers * self.per_layer_size


def gemma4(config: Any) -> Gemma4Spec:
    """The text model, alone or beside towers. The "unified" one lacks some of the keys."""
    per_layer_size = getattr(config, "hidden_size_per_layer_input", 0) or 0
    if per_layer_size:
        require(config, vocab_size_per_layer_input=config.vocab_size)
    function, mixers = activation(config.hidden_activation), _mixers(config)
    widths = (1 + (config.use_double_wide_mlp and each.kv_layer is not None) for each in mixers)
    return Gemma4Spec(
        config=config,
        mixers=mixers,
        mlps=tuple(
            DenseMlpSpec(intermediate_size=config.intermediate_size * width, activation=function)
            for width in widths
        ),
        experts=_experts(config, function) if getattr(config, "enable_moe_block", False) else None,
        per_layer_size=per_layer_size,
        norm=rms_norm(config),
        names=NAMES,
        ropes=_ropes(config),
        max_positions=config.max_position_embeddings,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping or 0,
        fits_float16=False,
    )


def gemma4_tower(config: Any) -> TowerSpec:
    if config.vision_config is None:
        raise SetupError("the config has no vision_config")
    return TowerSpec(
        config=config,
        modules=("model.vision_tower", "model.embed_vision"),
        is_bidirectional=_is_bidirectional(config.text_config),
        processor="baton.models.towers.pillow_processors:Gemma4Processor",
        inputs=("pixel_values", "image_position_ids"),
        pixel_layout="interleaved",  # the tower ignores the patches that pad
        embeddings_frame="<|image>{}<image|>",
    )


def gemma4_unified_tower(config: Any) -> TowerSpec:
    """The tower of the unified Gemma 4, which has no encoder: its patches are only projected."""
    processor = "baton.models.towers.pillow_processors:Gemma4UnifiedProcessor"
    return replace(gemma4_tower(config), modules=("model.embed_vision",), processor=processor)


def _is_bidirectional(config: Any) -> bool:
    return bool(config.use_bidirectional_attention == "vision")


def _mixers(config: Any) -> tuple[AttentionSpec, ...]:
    kinds, shared = config.layer_types, config.num_kv_shared_layers
    # A layer without KV reads that of the last layer of its kind that has some.
    sources = {kind: layer for layer, kind in enumerate(kinds[: max(len(kinds) - shared, 0)])}
    if lacking := set(kinds) - set(sources):
        raise SetupError(f"num_kv_shared_layers {shared} leaves no {min(lacking)} layer with KV")
    mixers = []
    for layer, kind in enumerate(kinds):
        mixer = attention(
            config.per_layer_config[layer],
            config.attention_bias,
            scale=1,
            qk_norm=rms_norm(config),
            value_norm=True,
            bidirectional_media=_is_bidirectional(config) and kind == "sliding_attention",
            value="k_proj" if config.attention_k_eq_v and kind == "full_attention" else "v_proj",
            kv_layer=sources[kind] if layer > sources[kind] else None,
        )
        mixers.append(windowed(config, mixer)[layer])
    return tuple(mixers)


def _experts(config: Any, function: str) -> ExpertsSpec:
    return experts(
        config,
        name="",
        top_k=config.top_k_experts,
        intermediate_size=config.moe_intermediate_size,
        activation=function,
        renormalize=True,
        router=RouterSpec(name="router.proj", expert_scales="router.per_expert_scale"),
    )


def _ropes(config: Any) -> Ropes:
    ropes = read_ropes(config, partial=True, any_type=True)
    for rope in ropes.values():
        kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
        if kind != "proportional" and (kind, share) != ("default", 1):
            raise SetupError(
                f"RoPE scaling {kind!r} with partial_rotary_factor {share} is not supported in "
                f"{config.model_type}"
            )
    return ropes
