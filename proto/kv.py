"""Messages about moving KV. They name ranges of tokens, layers and heads, so the sides may differ
in block size and in how their ranks divide the model.

On a rank's data socket a sender says `Hello` once. For each range it then sends `Ask`, and after
a `Grant` any number of `Chunk`s. `Done`, or a chunk marked as the last, ends the grant. Each chunk
with a payload is answered by `Stored`.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

MAX_RANKS = 256

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Range = tuple[_Count, _Count]


class GroupLayout(Struct, frozen=True):
    """What one group of a cache stores for each token, over all ranks."""

    name: str
    layers: int
    planes: int  # 2 for keys and values, 1 for hidden states
    heads: int
    head_dim: int
    dtype: str


class Part(NamedTuple):
    """Of one group. Layers and heads are numbered across all ranks."""

    layers: _Range
    heads: _Range

    @classmethod
    def of(cls, layers: range, heads: range) -> "Part":
        return cls((layers.start, layers.stop), (heads.start, heads.stop))


class Endpoint(Struct, frozen=True):
    """One rank's data socket, and the part that it holds of each group."""

    address: Annotated[str, Meta(pattern="^tcp://", max_length=300)]
    parts: tuple[Part, ...]


class Destination(Struct, frozen=True):
    """Where to push KV. The holder refuses unless `fingerprint` and `layout` equal its own."""

    ranks: Annotated[tuple[Endpoint, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    start: _Count  # the receiver already has the tokens before this one
    fingerprint: str
    layout: tuple[GroupLayout, ...]
    checksum: bool = False  # whether every chunk is to have one


class Hello(Struct, frozen=True, tag=True):
    pass


class Offers(Struct, frozen=True, tag=True):
    """Answers `Hello`: the connectors that the receiver accepts, and what each needs to know."""

    connectors: dict[str, bytes]
    parts: tuple[Part, ...]
    blocks: _Count
    block_size: Annotated[int, Meta(ge=1, le=2**16)]

    def __post_init__(self) -> None:
        if (self.blocks + 1) * self.block_size >= 2**31:
            raise ValueError("a slot must fit in 31 bits")


class Ask(Struct, frozen=True, tag=True):
    job: int
    start: _Count
    end: _Count
    connector: str
    one_sided: bool  # the sender will write into the pool itself


class Grant(Struct, frozen=True, tag=True):
    """The blocks that the asked tokens go to, from that of the first. None refuses."""

    blocks: list[_Count] | None


class Chunk(Struct, frozen=True, tag=True):
    """Part of what was granted has been written, or is in a second frame of this message."""

    group: _Count
    part: Part
    start: _Count
    end: _Count
    last: bool = False  # stands for a `Done` after it
    checksum: int | None = None  # of this KV in the sender's pool


class Stored(Struct, frozen=True, tag=True):
    """The receiver no longer needs the oldest payload."""

    wanted: bool  # false once it has given the transfer up


class Done(Struct, frozen=True, tag=True):
    """The sender will write nothing more under its grant."""


ToReceiver = Hello | Ask | Chunk | Done
ToSender = Offers | Grant | Stored
