"""Turns a picture into a tower's inputs and its text in a prompt, with Pillow and without torch."""

import copy
import inspect
import logging
import pkgutil
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.models.towers.spec import TowerSpec
from baton.proto.media import EMBEDDINGS, Array, TowerInputs

Arrays = Mapping[str, NDArray[Any]]

_CROPPING = "pan_and_scan|crop_to_patches"  # in the names of options of Gemma 3 and InternVL
_MOST_BIDIRECTIONAL_ROWS = 2048  # one step has to take them all, whatever its budget

_log = logging.getLogger(__name__)


class Sound(Protocol):
    def read(self, start: int, count: int) -> NDArray[np.int16]:
        """Up to `count` samples from `start` on, at 16 kHz."""


class Processed(NamedTuple):
    """One item, before it has a place in a prompt."""

    text: str  # replaces the placeholder that the chat template wrote
    num_rows: int  # each is a token of that text
    inputs: TowerInputs
    grid: tuple[int, int] | None = None


class Processor:
    """Wraps the family's processor from transformers. Any thread may call it.

    `options` change the image processor's settings. Methods raise ValueError for a bad item.
    """

    extra_positions = 0  # of the context, which each item takes besides its tokens

    def __init__(
        self, spec: TowerSpec, folder: Path, tokenizer: Any, options: Mapping[str, Any]
    ) -> None:
        self.spec, self._latest = spec, threading.local()
        self.image_processor = self._read_image_processor(folder, options)
        for name in options.keys() - self.image_processor.valid_kwargs.__annotations__.keys():
            _log.warning("--mm-processor-kwargs: this model's image processor has no %s", name)
        # A copy, because some processors add tokens to their tokenizer.
        self.placeholder = self._load_processor(folder, copy.deepcopy(tokenizer))
        # A processor's own defaults for these would replace the image processor's settings.
        self._cropping = {n: v for n, v in options.items() if re.search(_CROPPING, n)}
        self.row_token_id = int(spec.config.image_token_id)  # the token that stands for a row
        self._row_token = str(tokenizer.convert_ids_to_tokens(self.row_token_id))

    def image(self, picture: Any) -> Processed:
        """Processes a Pillow image in RGB."""
        as_bytes = {"do_rescale": False, "do_normalize": False} if self.spec.pixel_layout else {}
        made, text = self._process(picture, return_tensors="np", **as_bytes, **self._cropping)
        arrays = {name: np.asarray(made[name]) for name in self.spec.inputs}
        if as_bytes:
            arrays["pixel_values"] = arrays["pixel_values"].astype(np.uint8, copy=False)
        inputs = TowerInputs(as_wire(arrays), *(self._normalisation() if as_bytes else ()))
        return Processed(text, text.count(self._row_token), inputs, self.grid(arrays))

    def clips(self, sound: Sound) -> Iterator[Processed]:
        """Processes a recording. Only a family that hears is asked."""
        raise NotImplementedError

    def embeddings(self, rows: NDArray[np.float32], others: Arrays) -> Processed:
        """Takes rows that a client has computed, and any outputs of the processor beside them."""
        if self.spec.embeddings_frame is None:
            raise ValueError("this model takes pictures, but not their embeddings")
        if self.spec.is_bidirectional and len(rows) > _MOST_BIDIRECTIONAL_ROWS:
            raise ValueError(f"one picture may have {_MOST_BIDIRECTIONAL_ROWS} rows at most")
        if rows.shape[1] != self.spec.width:
            raise ValueError(f"a row must have {self.spec.width} values, not {rows.shape[1]}")
        if (grid := self.grid(others)) and (min(grid) < 1 or grid[0] * grid[1] != len(rows)):
            raise ValueError(f"image_grid_thw does not describe {len(rows)} rows")
        text = self.spec.embeddings_frame.format(self._row_token * len(rows))
        return Processed(text, len(rows), TowerInputs(as_wire({EMBEDDINGS: rows})), grid)

    def grid(self, arrays: Arrays) -> tuple[int, int] | None:
        """With M-RoPE, the height and width of a picture in tokens."""
        if not self.spec.mrope_axes:
            return None
        if (patches := arrays.get("image_grid_thw")) is None or patches.size != 3:
            raise ValueError("this model also needs image_grid_thw, of three numbers")
        _, height, width = patches.ravel() // self.image_processor.merge_size
        return int(height), int(width)

    def _process(self, picture: Any, **options: Any) -> tuple[Mapping[str, Any], str]:
        """The processor's outputs, and the picture's text."""
        made = self._processor(images=[picture], text=[self.placeholder], padding=False, **options)
        return made, self._latest.text

    def _normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        own = self.image_processor
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        std = np.broadcast_to(std, 3)
        scale = (own.rescale_factor if own.do_rescale else 1) / std
        return tuple(scale.tolist()), tuple((-np.asarray(mean) / std).tolist())

    def _read_image_processor(self, folder: Path, options: Mapping[str, Any]) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        if self.spec.image_processor:
            named = pkgutil.resolve_name(self.spec.image_processor)
            return named.from_pretrained(folder, **options)
        # Only Pillow's: its pixels differ a little from torchvision's, and all gateways must agree.
        return AutoImageProcessor.from_pretrained(folder, backend="pil", **options)

    def _load_processor(self, folder: Path, tokenizer: Any) -> str:
        """Readies `_process`, and returns the placeholder that chat templates write."""
        import transformers  # only after the gateway has shut torch out

        base, latest = getattr(transformers, self.spec.processor_class), self._latest

        class OfImages(base):  # type: ignore[misc, valid-type]
            def check_argument_for_proper_class(self, *_: object) -> None:
                """Lets it go without a video processor, since those need torchvision."""

            def replace_image_token(self, *args: Any, **kwargs: Any) -> Any:
                latest.text = super().replace_image_token(*args, **kwargs)
                return latest.text

        saved = base.get_processor_dict(folder)[0] | dict.fromkeys(base.get_attributes())
        saved |= {"image_processor": self.image_processor, "tokenizer": tokenizer}
        saved |= self.spec.processor_settings
        names = inspect.signature(base).parameters.keys() & saved.keys()
        self._processor = OfImages(**{name: saved[name] for name in names})
        return str(self._processor.image_token)


def as_wire(arrays: Arrays) -> dict[str, Array]:
    narrowed = {n: a.astype(np.float32) if a.dtype == np.float64 else a for n, a in arrays.items()}
    return {name: Array(a.dtype.name, a.shape, a.tobytes()) for name, a in narrowed.items()}  # type: ignore[arg-type]
