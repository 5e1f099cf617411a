"""The towers whose rows a decoder reads by cross-attention, and Qwen2-Audio's."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperFeatureExtractor
from transformers.masking_utils import create_bidirectional_mask

from baton.models.encoder_decoder import with_shared_table
from baton.models.families.encoder_decoder import SAMPLE_RATE, SAMPLES_A_ROW, padded_length
from baton.models.families.qwen2_audio import audio_rows
from baton.models.layers.loader import Loader
from baton.models.towers.tower import Tower


class TextEncoder(Tower):
    """The encoder of T5 or BART. Its input is `input_ids`."""

    def load(self, load: Loader) -> None:
        super().load(replace(load, weights=with_shared_table(load.weights, "encoder")))

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        ids, config = inputs["input_ids"].long(), self.spec.config
        # On a GPU, an index beyond a table would end the process.
        is_too_long = len(ids) > getattr(config, "max_position_embeddings", len(ids))
        if is_too_long or ids.min() < 0 or ids.max() >= config.vocab_size:
            raise ValueError("its tokens do not fit the encoder")
        encoder = self.root.get_submodule(self.spec.modules[0])
        return _padded(encoder(input_ids=ids[None]).last_hidden_state[0])


class WhisperEncoder(Tower):
    """Whisper's encoder. Its input is `samples`: one window of sound at most."""

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        encoder = self.root.model.encoder
        return _padded(encoder(_spectrogram(encoder, inputs["samples"])).last_hidden_state[0])


class Qwen2AudioTower(Tower):
    """Whisper's encoder, which here does not attend to the silence that fills up its window."""

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        model, samples = self.root.model, inputs["samples"]
        features = _spectrogram(encoder := model.audio_tower, samples)
        places = torch.arange(encoder.config.max_source_positions, device=samples.device)
        is_heard = (places * SAMPLES_A_ROW < len(samples))[None]
        mask = create_bidirectional_mask(
            config=encoder.config,
            inputs_embeds=features.new_empty(1, len(places), 1),
            attention_mask=is_heard,
        )
        states = encoder(features, attention_mask=mask).last_hidden_state[0]
        rows: Tensor = model.multi_modal_projector(states[: audio_rows(len(samples))])
        return rows


class MllamaTower(Tower):
    """Mllama's tower. It takes all of a prompt's pictures, and puts their padding tiles last."""

    def __call__(self, modality: str, inputs: dict[str, Tensor]) -> Tensor:
        model, tiles = self.root.model, []
        for at in range(len(inputs["pixel_values"])):  # one by one, which bounds the memory
            picture = {name: each[None, at : at + 1] for name, each in inputs.items()}
            states = model.vision_model(**picture).last_hidden_state[0, 0]
            tiles.append(model.multi_modal_projector(states))
        order = inputs["aspect_ratio_mask"].flatten().argsort(descending=True, stable=True)
        return _padded(torch.cat(tiles)[order].flatten(0, 1))


def _padded(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, padded_length(len(rows)) - len(rows)))


def _spectrogram(encoder: Any, samples: Tensor) -> Tensor:
    """The log-mel spectrogram of 16-bit samples, filled up with silence to the encoder's window."""
    config, wave = encoder.config, samples.cpu().numpy() / 2**15
    features: Tensor = _extractor(config.num_mel_bins)(
        wave,
        sampling_rate=SAMPLE_RATE,
        max_length=config.max_source_positions * SAMPLES_A_ROW,
        return_tensors="pt",
        device=str(samples.device),
    ).input_features
    return features.to(samples.device, next(encoder.parameters()).dtype)


@cache
def _extractor(mel_bins: int) -> WhisperFeatureExtractor:
    return WhisperFeatureExtractor(feature_size=mel_bins)  # type: ignore[no-untyped-call]
