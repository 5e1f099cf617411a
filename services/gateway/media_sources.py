"""Where a request says that its media is. Nothing is fetched or decoded here.

A message's content stays one string on its way to the chat template. A protocol writes each source
into that string, and `MediaLoader` then leaves the `slot` of each item in its place.
"""

import re
import secrets
from dataclasses import dataclass

import msgspec
from msgspec import Struct

# Both are secret, so no client's text has them.
_DELIMITER = f"\0{secrets.token_hex(16)}\0"
_SLOT_START = secrets.token_hex(16)
SLOTS = re.compile(rf"({_SLOT_START}[0-9a-f]{{64}})")


class MediaSource(Struct, frozen=True, omit_defaults=True):
    field: str  # of the request, for errors
    modality: str  # "image", "video" or "audio"
    urls: list[str] = []  # one, or a video's frames
    detail: str = "auto"
    embeddings: dict[str, str] = {}  # in place of `urls`: files of arrays, in base64, by name
    fallback: str | None = None  # the text for a model that cannot read it, in place of an error

    def as_text(self) -> str:
        return _DELIMITER + msgspec.json.encode(self).decode() + _DELIMITER


class LoadedItem:
    """An item that has been processed. It is no struct, so that no encoder walks its inputs."""

    def __init__(
        self,
        modality: str,
        hash: bytes,
        inputs: bytes,
        num_rows: int,
        grid: tuple[int, int] | None,
        text: str,
        spelling: "Spelling",
    ) -> None:
        self.modality, self.hash, self.inputs = modality, hash, inputs
        self.num_rows, self.grid, self.text, self.spelling = num_rows, grid, text, spelling
        self.slot = _SLOT_START + hash.hex()


@dataclass(frozen=True)
class Spelling:
    """How a model's prompts write one modality."""

    placeholder: str  # the chat template writes it once, and an item's text replaces it
    marker: str  # the placeholder with all that the template writes around it
    row_token_id: int  # the token that stands for a row, in an item's text


def has_source(text: str) -> bool:
    return _DELIMITER in text


def split_sources(text: str) -> tuple[list[str], list[MediaSource]]:
    """The sources in `text`, and the texts before, between and after them."""
    pieces = text.split(_DELIMITER)
    return pieces[::2], [msgspec.json.decode(each, type=MediaSource) for each in pieces[1::2]]
