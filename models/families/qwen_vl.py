"""Qwen's vision models, whose pictures keep their shape and whose positions have three axes."""

from dataclasses import dataclass, fields, replace
from typing import Any

from baton.models.families.common import (
    attention,
    decoder,
    experts,
    gated_mlp,
    require_if_given,
    rms_norm,
)
from baton.models.families.qwen import experts_by_layer, qwen2
from baton.models.towers.spec import TowerSpec, interleaved_axes, sectioned_axes
from baton.models.traits import BlockSpec, DecoderSpec, Names
from baton.proto.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class DeepstackSpec(DecoderSpec):
    implementation = "baton.models.deepstack:DeepstackDecoder"


def qwen2_vl(config: Any) -> DecoderSpec:
    """In text all three axes are equal, so that M-RoPE is plain RoPE."""
    return replace(qwen2(config), names=Names(body=("model", "model.language_model")))


def qwen3_vl(config: Any) -> DecoderSpec:
    return _deepstack(config, gated_mlp(config))


def qwen3_vl_moe(config: Any) -> DecoderSpec:
    require_if_given(config, norm_topk_prob=True)
    # Qwen publishes the stacked experts transposed, and transformers saves them as they are.
    size = config.moe_intermediate_size
    sparse = experts(config, intermediate_size=size, renormalize=True, maybe_transposed=True)
    return _deepstack(config, experts_by_layer(config, sparse))


def _deepstack(config: Any, mlps: BlockSpec | list[BlockSpec]) -> DeepstackSpec:
    mixer = attention(config, bias=config.attention_bias, qk_norm=rms_norm(config))
    spec = decoder(config, mixer, mlps, names=Names(body=("model.language_model",)))
    return DeepstackSpec(**{each.name: getattr(spec, each.name) for each in fields(spec)})


def qwen2_vl_tower(config: Any) -> TowerSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
    return _qwen_tower(config, sectioned_axes(sections))


def qwen2_5_vl_tower(config: Any) -> TowerSpec:
    spec, own = qwen2_vl_tower(config), "baton.models.towers.qwen2_5_vl:WindowedTower"
    return replace(spec, implementation=own) if config.vision_config.hidden_act == "silu" else spec


def qwen3_vl_tower(config: Any) -> TowerSpec:
    return replace(
        _interleaved_tower(config, [24, 20, 20]),
        implementation="baton.models.towers.variants:DeepstackTower",
        states_per_row=1 + len(config.vision_config.deepstack_visual_indexes),
    )


def qwen3_5_tower(config: Any) -> TowerSpec:
    if getattr(config.vision_config, "deepstack_visual_indexes", None):
        raise SetupError(f"deepstack_visual_indexes is not supported in {config.model_type}")
    return _interleaved_tower(config, [11, 11, 10])


def _interleaved_tower(config: Any, default_sections: list[int]) -> TowerSpec:
    rope = config.text_config.rope_parameters
    if not rope.get("mrope_interleaved", True):
        raise SetupError(f"mrope_interleaved False is not supported in {config.model_type}")
    axes = interleaved_axes(rope.get("mrope_section", default_sections))
    return _qwen_tower(config, axes)


def _qwen_tower(config: Any, mrope_axes: tuple[int, ...]) -> TowerSpec:
    processor = "baton.models.towers.qwen_processor:QwenProcessor"
    marker = "<|vision_start|>{}<|vision_end|>"
    return replace(patch_tower(config, mrope_axes), processor=processor, marker=marker)


def patch_tower(config: Any, mrope_axes: tuple[int, ...]) -> TowerSpec:
    """A tower that takes a picture as a list of patches and their grid."""
    return TowerSpec(
        config=config,
        modules=("model.visual",),
        mrope_axes=mrope_axes,
        inputs=("pixel_values", "image_grid_thw"),
        pixel_layout="patches",
    )
