"""The prefix hashes, which every process must compute alike."""

import struct
from hashlib import blake2b

import pytest

from baton.proto.hashing import LazyChain, chain_hashes

ROOT = bytes(range(16))


def as_documented(tokens):
    hashes = []
    for end in range(16, len(tokens) + 1, 16):
        start = (end - 1) // 256 * 256
        before = hashes[start // 16 - 1] if start else ROOT
        data = before + struct.pack(f"<{end - start}i", *tokens[start:end])
        hashes.append(blake2b(data, digest_size=16).digest())
    return hashes


@pytest.mark.parametrize("length", [0, 15, 16, 255, 256, 257, 272, 512, 700])
def test_every_way_to_a_chain_gives_the_same(length):
    tokens = [n * 7919 % 200_000 for n in range(length)]
    expected = as_documented(tokens)
    assert list(LazyChain(ROOT, tokens)) == expected
    for known in range(len(expected) + 1):
        assert chain_hashes(ROOT, tokens, expected[:known]) == expected[known:]


@pytest.mark.parametrize("at", [0, 255, 256, 300])
def test_a_token_changes_every_hash_from_its_own_on(at):
    one, other = (chain_hashes(ROOT, [0] * at + [token] + [0] * (699 - at)) for token in (1, 2))
    assert [a != b for a, b in zip(one, other, strict=True)] == [n >= at // 16 for n in range(43)]
