"""Arranges prompts for a decoder that reads an encoder's output by cross-attention.

The encoder's input is one media item, whose placeholders come before the decoder's tokens.
"""

import hashlib
from abc import ABC, abstractmethod
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from baton.models.families import encoder_decoder
from baton.models.families.encoder_decoder import EncoderDecoderSpec, padded_length
from baton.models.loading.config_files import read_config
from baton.models.towers.processor import as_wire
from baton.proto.hashing import tagged_digest
from baton.proto.media import MAX_VIEWS, Array, MediaItem, PromptMedia, TowerInputs, View
from baton.services.gateway.errors import ContextLengthError, bad_field


class Arranged(NamedTuple):
    """A prompt as workers take it."""

    tokens: list[int]
    media: PromptMedia | None
    max_tokens: int = 2**30  # that the decoder has positions for


class EncoderPrompts(ABC):
    max_source: int | None = None  # if the prompt's text is what the encoder reads, its limit

    @abstractmethod
    def arrange(
        self, field: str, tokens: list[int], media: PromptMedia | None, salt: str
    ) -> Arranged:
        """Arranges a prompt for workers. Raises a 400 on `field` if the model cannot take it."""


class EncoderText(EncoderPrompts):
    """Arranges prompts for T5 and BART: the encoder reads them, and the decoder starts afresh."""

    max_source: int

    def __init__(self, spec: EncoderDecoderSpec, settings: dict[str, Any]) -> None:
        self.max_source, self._positions = spec.encoder_positions, spec.decoder_positions
        start, forced = settings.get("decoder_start_token_id"), settings.get("forced_bos_token_id")
        if start is None:
            start = getattr(spec.config, "decoder_start_token_id", spec.config.pad_token_id)
        self._start: list[int] = [start] if forced is None else [start, forced]

    def arrange(
        self, field: str, tokens: list[int], media: PromptMedia | None, salt: str
    ) -> Arranged:
        if len(tokens) > self.max_source:
            detail = f"has {len(tokens)} tokens"
            raise ContextLengthError(field, detail, self.max_source, len(tokens))
        inputs = TowerInputs(as_wire({"input_ids": np.array(tokens, np.int32)}))
        media = encoder_input("text", inputs, len(tokens), salt)
        # Placeholders of the start token add no token to those that penalties see.
        placeholders = self._start[:1] * media.items[0].num_rows
        return Arranged(placeholders + self._start, media, self._positions - len(self._start))


class EncoderSound(EncoderPrompts):
    """Refuses text prompts for Whisper, whose prompts only `Transcription` makes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def arrange(
        self, field: str, tokens: list[int], media: PromptMedia | None, salt: str
    ) -> Arranged:
        raise bad_field(field, "this model only takes sound, at /v1/audio/transcriptions")


class EncoderPictures(EncoderPrompts):
    """Arranges prompts for Mllama.

    Text sees the last picture before it, or the last pictures that stand in a row. As in
    transformers, the text before the first picture sees all tiles, even those that only pad.
    """

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        self._tile_rows = (vision.image_size // vision.patch_size) ** 2 + 1

    def arrange(
        self, field: str, tokens: list[int], media: PromptMedia | None, salt: str
    ) -> Arranged:
        if not (media and media.items):
            return Arranged(tokens, None)
        if len(media.items) >= MAX_VIEWS:
            raise bad_field(field, f"may have {MAX_VIEWS - 1} pictures at most for this model")
        each = [msgspec.msgpack.decode(media.inputs[i.hash], type=TowerInputs) for i in media.items]
        arrays = {
            name: Array(
                a.dtype, (len(each), *a.shape[1:]), b"".join(e.arrays[name].data for e in each)
            )
            for name, a in each[0].arrays.items()
        }
        mask = arrays["aspect_ratio_mask"]
        is_real = np.frombuffer(mask.data, mask.dtype).reshape(mask.shape)
        bounds = [0, *accumulate((is_real.sum(1) * self._tile_rows).tolist())]
        views = [(0, 0, num_rows := is_real.size * self._tile_rows)]
        for index, item in enumerate(media.items):
            is_in_a_row = index and views[-1][0] == item.start - 1
            views.append(
                (item.start, views[-1][1] if is_in_a_row else bounds[index], bounds[index + 1])
            )
        joined = encoder_input("image", TowerInputs(arrays), num_rows, salt, tuple(views))
        placeholder = tokens[media.items[0].start]
        return Arranged([placeholder] * joined.items[0].num_rows + tokens, joined)


def encoder_input(
    modality: str, inputs: TowerInputs, num_rows: int, salt: str, views: tuple[View, ...] = ()
) -> PromptMedia:
    """The item for an input of which the encoder makes `num_rows`. By default, all are seen."""
    digest = hashlib.sha256(tagged_digest(salt=salt, modality=modality))
    digest.update(data := msgspec.msgpack.encode(inputs))
    length = padded_length(num_rows)
    item = MediaItem(
        modality=modality,
        hash=digest.digest(),
        start=0,
        num_rows=length,
        runs=((0, length),),
        views=views or ((0, 0, num_rows),),
    )
    return PromptMedia((item,), {item.hash: data})


def load_encoder_prompts(folder: Path) -> EncoderPrompts | None:
    """The `EncoderPrompts` of a checkpoint, or None for a model without cross-attention."""
    from transformers import AutoConfig  # only after the gateway has shut torch out

    settings = read_config(folder)
    match kind := settings.get("model_type"):
        case "t5" | "bart" if settings.get("is_encoder_decoder", True):
            spec = getattr(encoder_decoder, kind)(AutoConfig.for_model(**settings))
            if (folder / "generation_config.json").exists():
                settings |= read_config(folder, "generation_config.json")
            return EncoderText(spec, settings)
        case "whisper":
            return EncoderSound(folder)
        case "mllama":
            return EncoderPictures(AutoConfig.for_model(**settings))
    return None
