"""Processors for the families whose own, in transformers, need torchvision."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import Gemma4ImageProcessorPil
from transformers.image_processing_backends import PilBackend
from transformers.image_processing_base import BatchFeature
from transformers.image_utils import PILImageResampling, SizeDict
from transformers.processing_utils import ImagesKwargs

from baton.models.towers.processor import Processor


class PixtralProcessor(Processor):
    """Pixtral's processor. It writes a line of placeholders for each line of a picture's tokens."""

    def _load_processor(self, folder: Path, tokenizer: Any) -> str:
        if lacking := {"[IMG]", "[IMG_BREAK]", "[IMG_END]"} - tokenizer.get_added_vocab().keys():
            raise ValueError(f"the tokenizer has no {min(lacking)}")
        return "[IMG]"

    def _process(self, picture: Any, **options: Any) -> tuple[Mapping[str, Any], str]:
        config = self.spec.config
        side = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
        made = self.image_processor([picture], patch_size=side, **options)
        height, width = made["image_sizes"][0] // side
        return made, "[IMG_BREAK]".join(["[IMG]" * width] * height) + "[IMG_END]"


class Gemma4Processor(Processor):
    """Gemma 4's processor. That of transformers 5.17 needs torch, which a gateway does not have."""

    def _load_processor(self, folder: Path, tokenizer: Any) -> str:
        self._tokens = tokenizer.boi_token, tokenizer.image_token, tokenizer.eoi_token
        return str(tokenizer.image_token)

    def _process(self, picture: Any, **options: Any) -> tuple[Mapping[str, Any], str]:
        made, (begin, row, end) = self.image_processor([picture], **options), self._tokens
        return made, begin + row * int(made["num_soft_tokens_per_image"][0]) + end


class Gemma4UnifiedProcessor(Gemma4Processor):
    """The processor of the unified Gemma 4.

    That model joins neighbouring patches, which gives those of Gemma 4 at a larger patch size.
    """

    def _read_image_processor(self, folder: Path, options: Mapping[str, Any]) -> Any:
        loaded = Gemma4ImageProcessorPil.from_pretrained(folder, **options)
        loaded.patch_size *= loaded.pooling_kernel_size
        loaded.pooling_kernel_size = 1
        return loaded


class Llama4Processor(Processor):
    def _read_image_processor(self, folder: Path, options: Mapping[str, Any]) -> Any:
        return Llama4Tiler.from_pretrained(folder, **options)


class _TilerOptions(ImagesKwargs, total=False):
    max_patches: int
    resize_to_max_canvas: bool


class Llama4Tiler(PilBackend):
    """Puts a picture in the corner of a black canvas of tiles. Several are followed by a whole."""

    valid_kwargs = _TilerOptions
    size = {"height": 336, "width": 336}  # noqa: RUF012
    resample = PILImageResampling.BILINEAR
    image_mean = image_std = (0.5, 0.5, 0.5)
    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    max_patches, resize_to_max_canvas = 16, False

    def _preprocess(self, images: list[NDArray[Any]], **options: Any) -> BatchFeature:  # type: ignore[override]
        tiled = [self._tiles(image, options) for image in images]
        pixels = np.concatenate([tiles for tiles, _ in tiled])
        if options["do_rescale"]:
            pixels = self.rescale(pixels, options["rescale_factor"])
        if options["do_normalize"]:
            by_channel = options["image_mean"], options["image_std"]
            pixels = np.stack([self.normalize(tile, *by_channel) for tile in pixels])
        made = {"pixel_values": pixels, "aspect_ratios": [grid for _, grid in tiled]}
        return BatchFeature(made, options["return_tensors"])

    def _tiles(
        self, image: NDArray[Any], options: Mapping[str, Any]
    ) -> tuple[NDArray[Any], tuple[int, int]]:
        """`[tiles, 3, side, side]`, and how many lie down and across."""
        side, resample, (_, height, width) = (
            options["size"].height,
            options["resample"],
            image.shape,
        )
        most, enlarges = options["max_patches"], options["resize_to_max_canvas"]
        scales = {
            (down, across): min(Fraction(down * side, height), Fraction(across * side, width))
            for down in range(1, most + 1)
            for across in range(1, most // down + 1)
        }
        holding = [scale for scale in scales.values() if scale >= 1]
        best = min(holding) if holding and not enlarges else max(scales.values())
        down, across = min((grid for grid in scales if scales[grid] == best), key=np.prod)

        box = down * side, across * side
        if not enlarges:  # it grows only to the size of one tile
            box = min(max(height, side), box[0]), min(max(width, side), box[1])
        # In floats, so that it rounds as transformers does.
        if (scale := box[1] / width) < box[0] / height:
            height, width = max(int(height * scale), 1), box[1]
        else:
            height, width = box[0], max(int(width * (box[0] / height)), 1)
        canvas = np.zeros((3, down * side, across * side), np.uint8)
        canvas[:, :height, :width] = self.resize(image, SizeDict(height, width), resample)
        tiles = canvas.reshape(3, down, side, across, side).transpose(1, 3, 0, 2, 4)
        parts = [tiles.reshape(-1, 3, side, side)]
        if down * across > 1:
            parts.append(self.resize(image, options["size"], resample)[None])
        return np.concatenate(parts), (down, across)
