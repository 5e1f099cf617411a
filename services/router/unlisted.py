"""Chains of hashes that workers have, or are about to have, and that the index cannot show yet."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from baton.proto.hashing import HASH_TOKENS

INDEX_LAG_SECONDS = 1.0  # the longest that a cached block is expected to take to reach the index


class Openings(dict[bytes, dict["Prefixes", None]]):
    """By a chain's first hash, all that have it, so that no job need search the fleet."""

    def holders(self, chain: Sequence[bytes], tokens: int) -> Iterator[str]:
        """The workers with more than `tokens` of the chain."""
        if tokens // HASH_TOKENS < len(chain) and (found := self.get(chain[0])):
            digest = chain[tokens // HASH_TOKENS]
            yield from (each.worker for each in found if digest in each.counts)


class Prefixes:
    def __init__(self, worker: str, openings: Openings) -> None:
        self.worker, self._openings = worker, openings
        self.counts: Counter[bytes] = Counter()

    def add(self, chain: list[bytes]) -> None:
        if chain:
            self.counts.update(chain)
            self._openings.setdefault(chain[0], {})[self] = None

    def add_briefly(self, chain: list[bytes]) -> None:
        if chain:
            self.add(chain)
            asyncio.get_running_loop().call_later(INDEX_LAG_SECONDS, self.remove, chain)

    def remove(self, chain: list[bytes]) -> None:
        counts = self.counts
        for digest in chain:
            if (count := counts.pop(digest)) > 1:
                counts[digest] = count - 1
        if chain and chain[0] not in counts:
            del self._openings[chain[0]][self]
            if not self._openings[chain[0]]:
                del self._openings[chain[0]]

    def tokens_of(self, chain: Sequence[bytes]) -> int:
        if not (self.counts and chain and chain[0] in self.counts):
            return 0
        return HASH_TOKENS * bisect_left(chain, True, key=lambda each: each not in self.counts)
