"""Qwen's vision models, whose pictures keep their shape and whose positions have three axes."""

from dataclasses import replace
from typing import Any

from baton.models.families.qwen import qwen2
from baton.models.towers.spec import TowerSpec, sectioned_axes
from baton.models.traits import DecoderSpec, Names


def qwen2_vl(config: Any) -> DecoderSpec:
    """In text all three axes are equal, so that M-RoPE is plain RoPE."""
    return replace(qwen2(config), names=Names(body=("model", "model.language_model")))


def qwen2_5_vl_tower(config: Any) -> TowerSpec:
    sections = config.text_config.rope_parameters.get("mrope_section", [16, 24, 24])
    return TowerSpec(
        config=config,
        modules=("model.visual",),
        mrope_axes=sectioned_axes(sections),
        processor_class="Qwen2_5_VLProcessor",
        inputs=("pixel_values", "image_grid_thw"),
        pixel_layout="patches",
        marker="<|vision_start|>{}<|vision_end|>",
    )
