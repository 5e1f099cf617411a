"""Chained prefix hashes, equal in every process and for every block size."""

import struct
from collections.abc import Sequence
from hashlib import sha256

HASH_TOKENS = 16
HASH_BYTES = 16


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
    data, size = struct.pack(f"<{len(tokens)}i", *tokens), 4 * HASH_TOKENS
    return [
        parent := sha256(parent + data[end - size : end]).digest()[:HASH_BYTES]
        for end in range(size, len(data) + 1, size)
    ]
