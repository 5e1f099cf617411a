"""What a prompt holds besides tokens: items that a tower turns into rows of hidden states.

A job only names its items. An item's inputs travel apart, and only to a worker that asks for them.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

MEDIA_BLOCK_ROWS = 16  # in a block of the pool that keeps towers' outputs
PIECE_BYTES = 8 * 2**20  # of an item's inputs in one message
# The name of the only input of an item whose rows the client has computed itself.
EMBEDDINGS = "embeddings"

_Position = Annotated[int, Meta(ge=0, lt=2**31)]
_Count = Annotated[int, Meta(ge=1, lt=2**31)]
# From this position of a decoder on, tokens see an encoder's rows from the second to the third.
View = tuple[_Position, _Position, _Position]
MAX_VIEWS = 32


class MediaItem(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One picture, recording or encoder's text, and its place in a prompt."""

    modality: str  # a plain string, so that a worker can refuse one of a later release
    hash: Annotated[bytes, Meta(min_length=16, max_length=64)]  # of all that decides its rows
    start: _Position  # the first token whose state depends on it
    num_rows: _Count
    # The position and length of each run of placeholder tokens. Its rows replace their embeddings,
    # in order.
    runs: tuple[tuple[_Position, _Count], ...] = ()
    grid: tuple[_Count, _Count] | None = None  # for M-RoPE: the height and width of its one run
    # For an item that is read by cross-attention, in order. Its one run starts the prompt.
    views: Annotated[tuple[View, ...], Meta(max_length=MAX_VIEWS)] = ()

    @property
    def end(self) -> int:
        """The position after the item. Its rows are needed only for the tokens before that."""
        return sum(self.runs[-1]) if self.runs else self.start + 1


class Array(Struct, frozen=True, array_like=True):
    dtype: Literal["bool", "uint8", "int16", "int32", "int64", "float16", "float32"]
    shape: tuple[int, ...]
    data: bytes  # little-endian, row-major


class TowerInputs(Struct, frozen=True, omit_defaults=True):
    """What a processor made of one item. It travels as MessagePack, cut into pieces."""

    arrays: dict[str, Array]  # by the name of the tower's argument
    # Pixels travel as bytes, a quarter of their final size. By channel, these make floats of them.
    pixel_scale: tuple[float, ...] = ()
    pixel_shift: tuple[float, ...] = ()


class PromptMedia(NamedTuple):
    """A prompt's items, with the inputs that a gateway keeps until the request ends."""

    items: tuple[MediaItem, ...]
    inputs: dict[bytes, bytes]  # each an encoded `TowerInputs`, by its item's hash


class MediaSlice(Struct, array_like=True):
    """Consecutive rows of one item, which consecutive tokens of a span take as their embeddings."""

    offset: int  # of the first token in the span
    first_row: int
    count: int
    blocks: list[int]  # from the one that holds `first_row`


class SpanMedia(Struct, array_like=True):
    """What a step needs for a span of a prompt that is not yet past its last item."""

    slices: list[MediaSlice]
    positions: list[list[int]]  # for M-RoPE: the tokens' times, rows and columns; else empty


class RunTower(Struct, frozen=True, tag=True):
    """Tells a rank to compute an item's rows, and to keep them in `blocks`."""

    modality: str
    inputs: bytes
    num_rows: int
    blocks: list[int]


def is_media_transfer(transfer: int) -> bool:
    """True for the id of a transfer of a tower's output. Those of KV are never negative."""
    return transfer < 0
