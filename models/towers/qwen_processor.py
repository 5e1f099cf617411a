"""The processor of Qwen's vision models, which only resizes a picture. A worker cuts the patches.

That of transformers makes them as floats, each twice, and so takes longer than the tower.
"""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from baton.models.towers.processor import Processed, Processor, as_wire
from baton.proto.media import Array, TowerInputs

# Strips are resized side by side. Their number must not follow the cores: it may move a pixel by
# one level, and all gateways must agree.
_STRIP_PIXELS, _MOST_STRIPS = 2**17, 6
_WIDEST_FILTER = 3  # rows on each side, for Lanczos
_threads = ThreadPoolExecutor(_MOST_STRIPS, "resize")


class QwenProcessor(Processor):
    def image(self, picture: Any) -> Processed:
        own, (width, height) = self.image_processor, picture.size
        side = own.patch_size * own.merge_size  # of a token
        if own.do_resize:
            limits = own.size["shortest_edge"], own.size["longest_edge"]
            height, width = smart_resize(height, width, side, *limits)
        if height % side or width % side:
            raise ValueError(f"without do_resize, a picture's sides must be multiples of {side}")
        patches = np.array([[1, height // own.patch_size, width // own.patch_size]])
        pixels = Array("uint8", (height, width, 3), _resized(picture, height, width, own.resample))
        arrays = {"pixel_values": pixels} | as_wire({"image_grid_thw": patches})
        down, across = grid = height // side, width // side
        inputs = TowerInputs(arrays, *self._normalisation())
        return Processed(self.placeholder * down * across, down * across, inputs, grid)

    def _read_image_processor(self, folder: Path, options: Mapping[str, Any]) -> Any:
        """Loads the image processor, letting the operator's `size` win over the file's limits."""
        size, names = options.get("size", {}), {"shortest_edge": "min", "longest_edge": "max"}
        limits = {f"{names[edge]}_pixels": size[edge] for edge in names if edge in size}
        return super()._read_image_processor(folder, limits | dict(options))

    def _load_processor(self, folder: Path, tokenizer: Any) -> str:
        token = tokenizer.convert_ids_to_tokens(self.spec.config.image_token_id)
        if token not in tokenizer.get_added_vocab():
            raise ValueError("the tokenizer has no token for the config's image_token_id")
        return str(token)


def _resized(picture: Any, height: int, width: int, resample: int) -> bytes:
    reach = _WIDEST_FILTER * math.ceil(picture.height / height) + 1

    def strip(rows: tuple[int, int]) -> bytes:
        """Resizes a strip across, then down, as torchvision does. Pillow would go by the sizes."""
        top, bottom = (row * picture.height / height for row in rows)
        first, last = max(int(top) - reach, 0), min(int(bottom) + reach, picture.height)
        part = picture.crop((0, first, picture.width, last)).resize((width, last - first), resample)
        box = 0, top - first, width, bottom - first
        return bytes(part.resize((width, rows[1] - rows[0]), resample, box).tobytes())

    count = min(max(height * width // _STRIP_PIXELS, 1), _MOST_STRIPS, height)
    edges = [height * index // count for index in range(count + 1)]
    return b"".join(_threads.map(strip, pairwise(edges)))
