"""Chained prefix hashes, equal in every process and for every block size."""

import struct
from collections.abc import Sequence
from hashlib import blake2b, sha256

HASH_TOKENS = 16
HASH_BYTES = 16

_RUN = struct.Struct(f"{4 * HASH_TOKENS}s")
_EMPTY = blake2b(digest_size=HASH_BYTES)  # copying one is quicker than making one


def tagged_digest(**fields: str) -> bytes:
    """A digest of named strings. Lengths are included, so no two inputs run together."""
    digest = sha256()
    for text in (part for field in sorted(fields.items()) for part in field):
        data = text.encode()
        digest.update(struct.pack("<Q", len(data)) + data)
    return digest.digest()[:HASH_BYTES]


def chain_root(fingerprint: str, scope: str = "") -> bytes:
    """Where the chain starts. It covers everything but the tokens that decides the KV."""
    return tagged_digest(fingerprint=fingerprint, scope=scope)


def chain_hashes(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """One hash for each full run of `HASH_TOKENS` tokens, covering `parent` and all before it."""
    data = struct.Struct(f"<{len(tokens)}i").pack(*tokens)
    hashes = []
    for (run,) in _RUN.iter_unpack(data[: len(data) - len(data) % _RUN.size]):
        digest = _EMPTY.copy()
        digest.update(parent + run)
        hashes.append(parent := digest.digest())
    return hashes
