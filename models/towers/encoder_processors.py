"""The processors of Mllama and Qwen2-Audio. They need no torch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.models.families.encoder_decoder import SAMPLES_A_ROW
from baton.models.families.qwen2_audio import audio_rows
from baton.models.towers.processor import Arrays, Processed, Processor, Sound, as_wire
from baton.models.towers.spec import TowerSpec
from baton.proto.media import TowerInputs

_LEAST_SAMPLES = 4 * SAMPLES_A_ROW  # shorter sound is filled up, so that it has rows


class MllamaProcessor(Processor):
    """Mllama's processor, for which a picture takes one token of the text.

    `EncoderPictures` then joins a prompt's pictures.
    """

    def __init__(
        self, spec: TowerSpec, folder: Path, tokenizer: Any, options: Mapping[str, Any]
    ) -> None:
        super().__init__(spec, folder, tokenizer, options)
        vision = spec.config.vision_config
        tile_rows = (vision.image_size // vision.patch_size) ** 2 + 1
        self.extra_positions = self.image_processor.max_image_tiles * tile_rows

    def image(self, picture: Any) -> Processed:
        made = self.image_processor(images=[[picture]], return_tensors="np")
        arrays = {name: np.asarray(made[name])[0] for name in self.spec.inputs}
        return Processed(self.placeholder, 1, TowerInputs(as_wire(arrays)))

    def embeddings(self, rows: NDArray[np.float32], others: Arrays) -> Processed:
        raise ValueError("this model takes pictures, but not their embeddings")


class Qwen2AudioProcessor(Processor):
    def __init__(
        self, spec: TowerSpec, folder: Path, tokenizer: Any, options: Mapping[str, Any]
    ) -> None:
        self.spec, self.row_token_id = spec, int(spec.config.audio_token_id)
        self.placeholder = str(tokenizer.convert_ids_to_tokens(self.row_token_id))

    def clips(self, sound: Sound) -> Iterator[Processed]:
        """An item for each window of the tower, so that none of a long recording is lost."""
        start, size = 0, self.spec.config.audio_config.max_source_positions * SAMPLES_A_ROW
        while len(samples := sound.read(start, size)):
            start += len(samples)
            samples = np.pad(samples, (0, max(_LEAST_SAMPLES - len(samples), 0)))
            rows, inputs = audio_rows(len(samples)), TowerInputs(as_wire({"samples": samples}))
            yield Processed(self.placeholder * rows, rows, inputs)
