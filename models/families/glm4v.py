"""GLM-4.1V to 4.6V: GLM-4, dense or with experts, under a tower like Qwen2-VL's."""

from dataclasses import replace
from typing import Any

from baton.models.families.common import require_if_given
from baton.models.families.glm4 import dense_glm4, glm4_moe
from baton.models.families.qwen_vl import patch_tower
from baton.models.towers.spec import TowerSpec, sectioned_axes
from baton.models.traits import DecoderSpec

_BODY = ("model.language_model",)


def glm4v(config: Any) -> DecoderSpec:
    require_if_given(config, attention_bias=True)
    spec = dense_glm4(config, qkv_bias=True)
    return replace(spec, names=replace(spec.names, body=_BODY))


def glm4v_moe(config: Any) -> DecoderSpec:
    require_if_given(config, use_qk_norm=False)
    spec = glm4_moe(config)
    return replace(spec, names=replace(spec.names, body=_BODY), mtp=None)


def glm4v_tower(config: Any) -> TowerSpec:
    axes = sectioned_axes(config.text_config.rope_parameters.get("mrope_section", [8, 12, 12]))
    marker = "<|begin_of_image|>{}<|end_of_image|>"
    return replace(patch_tower(config, axes), marker=marker, processor_class="Glm4vProcessor")
