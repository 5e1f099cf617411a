"""The format of the disk tier's files, and where they lie.

    kv-1/tmp/ID                 a file that ranks are writing
    kv-1/XX/IDENTITY-DIGEST     an entry; DIGEST is that of its header, and starts with XX

A file is `MAGIC`, the length of an `Entry`, that `Entry` in MessagePack, and then each piece with a
checksum after it. A piece is `[layers, planes, heads, tokens, head_dim]`. Its checksum also covers
the header and the piece's place, so no bytes pass for those of another entry.

A file gets its name once it is whole. Nothing is synced: what a power cut tears fails its checksum.
"""

import os
import re
import stat
import struct
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self

import msgspec
import xxhash

from baton.proto.disk import Entry

FORMAT_VERSION = 1
MAGIC = b"BATONKV" + bytes([FORMAT_VERSION])
NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}")
UNFINISHED = "tmp"

_START = struct.Struct("<8sI")
_MOST_HEADER_BYTES = 2**24
_CHECKSUM_BYTES = 16
_decoder = msgspec.msgpack.Decoder(Entry)


class BadEntryError(Exception):
    """The file is torn, corrupt, or not what its name says."""


def root_in(folder: str) -> Path:
    return Path(folder, f"kv-{FORMAT_VERSION}")


def unfinished_path(root: Path, number: int) -> Path:
    return root / UNFINISHED / f"{number:016x}"


def path_of(root: Path, name: str) -> Path:
    return root / name.partition("-")[2][:2] / name


def name_prefix(identity: bytes) -> str:
    return identity[:8].hex()


class EntryFile:
    """Reads and writes the file of one entry."""

    def __init__(self, entry: Entry) -> None:
        self.entry, encoded = entry, msgspec.msgpack.encode(entry)
        self._header = _START.pack(MAGIC, len(encoded)) + encoded

    @classmethod
    def at(cls, path: Path) -> Self:
        """Reads only the header. Raises OSError or BadEntryError."""
        with _open(path, os.O_RDONLY) as file:
            magic, length = _START.unpack(file.read(_START.size).ljust(_START.size))
            if magic != MAGIC or length > _MOST_HEADER_BYTES:
                raise BadEntryError(f"it is not of format {FORMAT_VERSION}")
            try:
                found = cls(_decoder.decode(file.read(length)))
            except msgspec.DecodeError as error:
                raise BadEntryError(f"its header cannot be read: {error}") from error
            if found.name != path.name or found.size != os.fstat(file.fileno()).st_size:
                raise BadEntryError("its header does not match its name or its size")
        return found

    @cached_property
    def name(self) -> str:
        return f"{name_prefix(self.entry.identity)}-{xxhash.xxh3_128_hexdigest(self._header)}"

    @property
    def size(self) -> int:
        return self._offset(len(self.entry.pieces))

    def write(self, path: Path, pieces: Mapping[int, memoryview]) -> None:
        """Writes some pieces, by their number. Other processes may write the rest meanwhile."""
        with _open(path, os.O_WRONLY | os.O_CREAT) as file:
            if 0 in pieces:
                file.write(self._header)
            for number, data in pieces.items():
                file.seek(self._offset(number))
                file.write(data)
                file.write(self._checksum(number, data))

    def read(self, root: Path, number: int, data: memoryview) -> None:
        """Reads one piece into `data`. Raises OSError or BadEntryError."""
        with _open(path_of(root, self.name), os.O_RDONLY) as file:
            file.seek(self._offset(number))
            file.readinto(data)  # type: ignore[attr-defined]
            if file.read(_CHECKSUM_BYTES) != self._checksum(number, data):
                raise BadEntryError("its checksum does not match")

    def _offset(self, number: int) -> int:
        earlier = self.entry.pieces[:number]
        return len(self._header) + sum(piece.size + _CHECKSUM_BYTES for piece in earlier)

    def _checksum(self, number: int, data: memoryview) -> bytes:
        digest = xxhash.xxh3_128(self._header, seed=number)
        digest.update(data)
        return digest.digest()


def _open(path: Path, flags: int) -> BinaryIO:
    """Opens a plain file of this user's. It follows no link, and does not wait for a pipe."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid():
        os.close(descriptor)
        raise BadEntryError("it is not a plain file of this user's")
    return os.fdopen(descriptor, "wb" if flags & os.O_WRONLY else "rb")
