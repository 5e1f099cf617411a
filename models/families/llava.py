"""LLaVA and its like: any of several text models, under a tower and a projector."""

from dataclasses import replace
from typing import Any

from baton.models.families import llama, mistral, qwen
from baton.models.towers.spec import TowerSpec
from baton.models.traits import DecoderSpec, Names
from baton.proto.errors import SetupError

_TEXT_MODELS = {
    "llama": llama.llama,
    "ministral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
}
_NAMES = Names(
    body=("language_model.model", "model.language_model", "language_model", "model"),
    head=("lm_head", "language_model.lm_head"),
)
_MODULES = ("model.vision_tower", "model.multi_modal_projector")
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}  # beside a tile's patches


def llava(config: Any) -> DecoderSpec:
    """The text model of LLaVA, LLaVA-NeXT, InternVL, Mistral 3 or Pixtral."""
    if config.model_type not in _TEXT_MODELS:
        raise SetupError(f"the text model {config.model_type!r} is not supported under this tower")
    return replace(_TEXT_MODELS[config.model_type](config), names=_NAMES)


def llava_tower(config: Any) -> TowerSpec:
    if config.vision_config.model_type == "pixtral":
        return pixtral_tower(config)
    return _tile_tower(config, "LlavaProcessor")


def llava_next_tower(config: Any) -> TowerSpec:
    return replace(
        _tile_tower(config, "LlavaNextProcessor"),
        implementation="baton.models.towers.variants:LlavaNextTower",
        inputs=("pixel_values", "image_sizes"),
    )


def pixtral_tower(config: Any) -> TowerSpec:
    """The tower of Pixtral, and of Mistral 3, which merges neighbouring patches."""
    return TowerSpec(
        config=config,
        modules=_MODULES,
        processor="baton.models.towers.pillow_processors:PixtralProcessor",
        processor_class="",
        inputs=("pixel_values", "image_sizes"),
        pixel_layout="planes",
        embeddings_frame=None,
    )


def internvl_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        modules=_MODULES,
        processor_class="InternVLProcessor",
        pixel_layout="planes",
        embeddings_frame="<img>{}</img>",
    )


def _tile_tower(config: Any, processor_class: str) -> TowerSpec:
    if (vision := config.vision_config).model_type not in _CLASS_TOKENS:
        raise SetupError(f"the tower {vision.model_type!r} is not supported in {config.model_type}")
    return TowerSpec(
        config=config,
        modules=_MODULES,
        processor_class=processor_class,
        processor_settings={
            "patch_size": vision.patch_size,
            "vision_feature_select_strategy": config.vision_feature_select_strategy,
            "num_additional_image_tokens": _CLASS_TOKENS[vision.model_type],
        },
        pixel_layout="planes",
    )
