"""Chained hashes of a prompt's prefixes, equal in every process and for every block size.

There is one hash for each run of `HASH_TOKENS` tokens, and `STRETCH_RUNS` runs form a stretch. A
run's hash covers the last hash of the previous stretch, and its own stretch up to the run's end. So
a late hash needs only one earlier hash for each stretch.

A media item's hash is part of the run in which the item starts, and so of all later hashes.
"""

import functools
import struct
from collections.abc import Sequence
from hashlib import blake2b, sha256

from baton.proto.media import MediaItem

HASH_TOKENS = 16
HASH_BYTES = 16
STRETCH_RUNS = 16

_RUN = struct.Struct(f"{4 * HASH_TOKENS}s")
_STRETCH_BYTES = STRETCH_RUNS * _RUN.size
_EMPTY = blake2b(digest_size=HASH_BYTES)  # copying one is quicker than making one


def tagged_digest(**fields: str) -> bytes:
    """A digest of named strings. Lengths are included, so no two inputs run together."""
    digest = sha256()
    for text in (part for field in sorted(fields.items()) for part in field):
        data = text.encode()
        digest.update(struct.pack("<Q", len(data)) + data)
    return digest.digest()[:HASH_BYTES]


@functools.lru_cache(maxsize=256)
def chain_root(fingerprint: str, scope: str = "") -> bytes:
    """The hash that a chain starts from. It covers all that decides the KV, except the tokens."""
    return tagged_digest(fingerprint=fingerprint, scope=scope)


def chain_hashes(
    root: bytes, tokens: Sequence[int], known: Sequence[bytes] = (), media: Sequence[MediaItem] = ()
) -> list[bytes]:
    """One hash for each full run of `HASH_TOKENS` tokens, after those that are `known`."""
    first = len(known) // STRETCH_RUNS * STRETCH_RUNS
    data, hashes = _packed(tokens, media, first), [known[first - 1] if first else root]
    for start in range(0, len(data), _STRETCH_BYTES):
        digest = _EMPTY.copy()
        digest.update(hashes[-1])
        for (run,) in _RUN.iter_unpack(data[start : start + _STRETCH_BYTES]):
            digest.update(run)
            hashes.append(digest.digest())
    return hashes[1 + len(known) - first :]


def split_hashes(joined: bytes) -> list[bytes]:
    return [joined[at : at + HASH_BYTES] for at in range(0, len(joined), HASH_BYTES)]


class LazyChain(Sequence[bytes]):
    """The hashes of `chain_hashes`, each computed only when it is read."""

    def __init__(self, root: bytes, tokens: Sequence[int], media: Sequence[MediaItem] = ()) -> None:
        self._data, self._length = _packed(tokens, media), len(tokens) // HASH_TOKENS
        self._hashes = {-1: root}
        for index in range(STRETCH_RUNS - 1, self._length, STRETCH_RUNS):
            self._compute(index)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> bytes:  # type: ignore[override]
        if not 0 <= index < self._length:
            raise IndexError(index)
        return self._hashes.get(index) or self._compute(index)

    def _compute(self, index: int) -> bytes:
        first, digest = index - index % STRETCH_RUNS, _EMPTY.copy()
        digest.update(self._hashes[first - 1])
        digest.update(self._data[first * _RUN.size : (index + 1) * _RUN.size])
        return self._hashes.setdefault(index, digest.digest())


def _packed(tokens: Sequence[int], media: Sequence[MediaItem], first: int = 0) -> bytes:
    """The tokens of the full runs from run `first` on, as little-endian int32.

    A run in which an item starts is replaced by a digest of both, which has the same size.
    """
    tokens = tokens[first * HASH_TOKENS :]
    data = struct.Struct(f"<{len(tokens)}i").pack(*tokens)[: len(tokens) // HASH_TOKENS * _RUN.size]
    if not media:
        return data
    runs = bytearray(data)
    for item in media:
        if 0 <= (at := (item.start // HASH_TOKENS - first) * _RUN.size) < len(runs):
            run, named = slice(at, at + _RUN.size), repr((item.hash, item.start, item.grid))
            runs[run] = blake2b(runs[run] + named.encode(), digest_size=_RUN.size).digest()
    return bytes(runs)
