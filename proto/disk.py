"""The header of an entry in the disk tier, and the commands with which ranks write and read one."""

from msgspec import Struct

from baton.proto.hashing import HASH_TOKENS, split_hashes
from baton.proto.kv import Part


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """Some layers and heads of one tensor: the part of an entry that one rank has written."""

    tensor: int
    part: Part
    size: int  # in bytes


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """One cache group's state for the tokens from `start` to `end`, over all ranks.

    A recurrent state counts as the last token that it has taken in.
    """

    identity: bytes  # a digest of the fingerprint, which covers the weights, and of the tensors
    group: int
    start: int
    end: int
    # The chain hashes that end at `end`, joined: its tokens', or for the index all of the prefix.
    hashes: bytes
    drafted: bool  # True if a draft had read the tokens, so that its KV is there too
    pieces: tuple[Piece, ...]

    @property
    def listed_hashes(self) -> list[bytes]:
        return split_hashes(self.hashes)

    @property
    def own_hashes(self) -> list[bytes]:
        return self.listed_hashes[(self.start - self.end) // HASH_TOKENS :]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class Save(Struct, frozen=True, tag=True):
    """Tells a rank to write its pieces of an entry into the unfinished file with this id."""

    id: int
    entry: Entry
    writers: list[int]  # the rank for each piece
    blocks: list[int]  # negated for one in host memory


class Fill(Struct, frozen=True, array_like=True):
    """Some tokens of an entry, and the blocks that they go to. The first block holds `start`."""

    entry: Entry
    start: int
    end: int
    blocks: list[int]


class Restore(Struct, frozen=True, tag=True):
    """Tells a rank to read its layers and heads of some entries into its pool."""

    id: int
    fills: list[Fill]


class Abandon(Struct, frozen=True, tag=True):
    """Tells a rank to stop a `Restore`. It answers without waiting for the disk."""

    id: int


class Copied(Struct, frozen=True, tag=True):
    """One rank no longer reads the blocks of a `Save`. This does not wait for the disk."""

    id: int


class Written(Struct, frozen=True, tag=True):
    """One rank has ended a `Save`."""

    id: int
    error: str | None = None
    is_full: bool = False  # True if the error is a lack of space


class Filled(Struct, frozen=True, tag=True):
    """One rank has ended one fill of a `Restore`."""

    id: int
    index: int
    seconds: float  # since it began to read the first
    error: str | None = None


class Abandoned(Struct, frozen=True, tag=True):
    """One rank no longer writes the blocks of a `Restore`."""

    id: int


DiskCommand = Save | Restore | Abandon
DiskEvent = Copied | Written | Filled | Abandoned
