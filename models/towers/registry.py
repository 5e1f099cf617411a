"""Maps a checkpoint's `model_type` to its tower. Importing this does not import torch."""

import logging
from collections.abc import Callable
from typing import Any

from baton.models.families import (
    encoder_decoder,
    gemma,
    gemma4,
    glm4v,
    idefics3,
    llama4,
    llava,
    mllama,
    qwen2_audio,
    qwen_vl,
)
from baton.models.towers.spec import TowerSpec
from baton.proto.errors import SetupError

_log = logging.getLogger(__name__)

# Each takes transformers' config of the whole model. Its text model is in `FAMILIES`.
TOWERS: dict[str, Callable[[Any], TowerSpec]] = {
    "bart": encoder_decoder.text_tower,
    "gemma3": gemma.gemma3_tower,
    "gemma4": gemma4.gemma4_tower,
    "gemma4_unified": gemma4.gemma4_unified_tower,
    "glm4v": glm4v.glm4v_tower,
    "glm4v_moe": glm4v.glm4v_tower,
    "idefics3": idefics3.idefics3_tower,
    "internvl": llava.internvl_tower,
    "llama4": llama4.llama4_tower,
    "llava": llava.llava_tower,
    "llava_next": llava.llava_next_tower,
    "mistral3": llava.pixtral_tower,
    "mllama": mllama.mllama_tower,
    "qwen2_5_vl": qwen_vl.qwen2_5_vl_tower,
    "qwen2_audio": qwen2_audio.qwen2_audio_tower,
    "qwen2_vl": qwen_vl.qwen2_vl_tower,
    "qwen3_5": qwen_vl.qwen3_5_tower,
    "qwen3_5_moe": qwen_vl.qwen3_5_tower,
    "qwen3_vl": qwen_vl.qwen3_vl_tower,
    "qwen3_vl_moe": qwen_vl.qwen3_vl_tower,
    "t5": encoder_decoder.text_tower,
    "whisper": encoder_decoder.whisper_tower,
}


def tower_of(config: Any) -> TowerSpec | None:
    """The spec of a model's tower, or None if it has none or Baton refuses it.

    The text model can run without its tower.
    """
    try:
        return TOWERS[config.model_type](config) if config.model_type in TOWERS else None
    except SetupError as error:
        _log.warning("the model's tower is left out: %s", error)
        return None
