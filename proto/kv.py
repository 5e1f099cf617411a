"""The messages of a KV transfer, on a rank's data socket.

They name ranges of tokens, layers and heads, so the two sides may differ in block size and in how
their ranks divide the model.

A sender says `Hello` once. For each range of tokens it then sends `Ask`, and after a `Grant` any
number of `Chunk`s. `Done`, or a chunk marked as the last, ends the grant. The receiver answers each
chunk that has a payload, or wants a verdict, with `Stored`.
"""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, field

MAX_RANKS = 256

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
_Range = tuple[_Count, _Count]


class StateLayout(Struct, frozen=True, omit_defaults=True):
    """One tensor of a cache, over all ranks: the state of some layers that have the same shape."""

    name: str
    layers: int
    planes: int  # 2 for keys and values, else 1
    heads: int
    head_dim: int
    dtype: str
    group: int = 0  # the cache group whose blocks index it
    # If False, a block holds one recurrent state, which travels as the block's last token.
    per_token: bool = True


class Part(NamedTuple):
    """Ranges of one tensor's layers and heads, which are numbered across all ranks."""

    layers: _Range
    heads: _Range

    @classmethod
    def of(cls, layers: range, heads: range) -> "Part":
        return cls((layers.start, layers.stop), (heads.start, heads.stop))


class Endpoint(Struct, frozen=True):
    """One rank's data socket, and the part that it holds of each tensor."""

    address: Annotated[str, Meta(pattern="^tcp://", max_length=300)]
    parts: tuple[Part, ...]


class Destination(Struct, frozen=True):
    """Where to send KV. The sender refuses unless `fingerprint` and `layout` equal its own."""

    ranks: Annotated[tuple[Endpoint, ...], Meta(min_length=1, max_length=MAX_RANKS)]
    start: _Count  # the receiver already has the tokens before this one
    fingerprint: str
    layout: tuple[StateLayout, ...]
    checksum: bool = False  # True if every chunk must carry a checksum


class KeyShare(Struct, frozen=True, tag=True):
    """An X25519 public key. On an encrypted connection each end sends one first, in the clear."""

    public: bytes


class Hello(Struct, frozen=True, tag="Hello"):
    """Opens a connection."""

    pass


class Offers(Struct, frozen=True, tag="Offers", omit_defaults=True):
    """Answers `Hello`: the receiver's pool, and how each of its connectors can be reached."""

    connectors: dict[str, bytes]
    parts: tuple[Part, ...]
    num_slabs: _Count = field(name="blocks")
    block_size: Annotated[int, Meta(ge=1, le=2**16)]
    blocks_per_slab: tuple[Annotated[int, Meta(ge=1, lt=2**31)], ...] = (1,)  # by cache group

    def __post_init__(self) -> None:
        if (self.num_slabs + 1) * max(self.blocks_per_slab, default=1) * self.block_size >= 2**31:
            raise ValueError("a slot must fit in 31 bits")


class Ask(Struct, frozen=True, tag="Ask"):
    """Asks for permission to write a transfer's tokens from `start` to `end`."""

    job: int
    start: _Count
    end: _Count
    connector: str
    one_sided: bool  # the sender will write into the pool itself


class Grant(Struct, frozen=True, tag="Grant"):
    """Answers `Ask` with the blocks of those tokens, in order. None is a refusal."""

    blocks: list[_Count] | None


class Chunk(Struct, frozen=True, tag="Chunk"):
    """Announces KV that has been written in place, or that is this message's second frame."""

    tensor: _Count = field(name="group")
    part: Part
    start: _Count
    end: _Count
    last: bool = False  # True ends the grant, as `Done` would
    checksum: int | None = None  # of this KV in the sender's pool
    wants_verdict: bool = False  # True asks for a `Stored`, even without a payload


class Stored(Struct, frozen=True, tag="Stored"):
    """Acknowledges the oldest payload, so that the sender may reuse its buffer."""

    wanted: bool  # False once the receiver has abandoned the transfer
    intact: bool | None = None  # whether the chunk matched its checksum, if that was compared


class Done(Struct, frozen=True, tag="Done"):
    """The sender will write nothing more under its grant."""


ToReceiver = Hello | Ask | Chunk | Done
ToSender = Offers | Grant | Stored
