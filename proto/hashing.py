"""Chained prefix hashes, equal in every process and for every block size."""

import struct
from collections.abc import Sequence
from hashlib import sha256

HASH_TOKENS = 16
HASH_BYTES = 16

_pack_tokens = struct.Struct(f"<{HASH_TOKENS}i").pack


def tagged_digest(**fields: str) -> bytes:
    """A digest of named strings. Lengths are included, so no two inputs run together."""
    digest = sha256()
    for text in (part for field in sorted(fields.items()) for part in field):
        data = text.encode()
        digest.update(struct.pack("<Q", len(data)) + data)
    return digest.digest()[:HASH_BYTES]


def chain_root(fingerprint: str, salt: str = "") -> bytes:
    """Where the chain starts. It covers everything but the tokens that decides the KV."""
    return tagged_digest(fingerprint=fingerprint, salt=salt)


def chain_hashes(parent: bytes, tokens: Sequence[int]) -> list[bytes]:
    """One hash for each full run of `HASH_TOKENS` tokens, covering `parent` and all before it."""
    hashes = []
    for end in range(HASH_TOKENS, len(tokens) + 1, HASH_TOKENS):
        parent = sha256(parent + _pack_tokens(*tokens[end - HASH_TOKENS : end])).digest()
        parent = parent[:HASH_BYTES]
        hashes.append(parent)
    return hashes
