"""Qwen2-Audio: a Qwen2 under Whisper's encoder."""

from dataclasses import replace
from typing import Any

from baton.models.families.encoder_decoder import SAMPLES_A_ROW
from baton.models.families.qwen import qwen2
from baton.models.towers.spec import TowerSpec
from baton.models.traits import DecoderSpec, Names

_NAMES = Names(
    # As published, and as releases of transformers save it.
    body=("language_model.model", "language_model.model.model", "model.language_model"),
    head=("language_model.lm_head", "lm_head"),
)


def qwen2_audio(config: Any) -> DecoderSpec:
    return replace(qwen2(config), names=_NAMES)


def qwen2_audio_tower(config: Any) -> TowerSpec:
    return TowerSpec(
        config=config,
        modalities=("audio",),
        implementation="baton.models.towers.encoders:Qwen2AudioTower",
        auto_class="AutoModelForSeq2SeqLM",
        modules=("model.audio_tower", "model.multi_modal_projector"),
        processor="baton.models.towers.encoder_processors:Qwen2AudioProcessor",
        marker="<|audio_bos|>{}<|audio_eos|>",
    )


def audio_rows(num_samples: int) -> int:
    """The tokens that some sound takes. Each pools two of the encoder's positions."""
    return -(-num_samples // SAMPLES_A_ROW) // 2
