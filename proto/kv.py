"""Messages about moving KV. They name token ranges, never the other side's blocks."""

from typing import Annotated

from msgspec import Meta, Struct

_Count = Annotated[int, Meta(ge=0)]


class GroupLayout(Struct, frozen=True):
    """What one group of a cache stores for each token."""

    name: str
    layers: int
    planes: int  # 2 for keys and values, 1 for hidden states
    heads: int
    head_dim: int
    dtype: str


class Destination(Struct, frozen=True):
    """Where to push KV. The holder refuses unless `fingerprint` and `layout` equal its own."""

    address: str
    start: _Count  # the receiver already has the tokens before this one
    fingerprint: str
    layout: tuple[GroupLayout, ...]


class Chunk(Struct, frozen=True, tag=True):
    """Heads a data message, which has one more frame for each group of the layout.

    A frame is `[layers, planes, heads, end - start, head_dim]`, row-major and little-endian.
    """

    job: int
    start: _Count
    end: _Count
