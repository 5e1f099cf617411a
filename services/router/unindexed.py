"""Prefixes that workers have cached or are about to, and that the index does not list yet."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from baton.proto.hashing import HASH_TOKENS

INDEX_LAG_SECONDS = 1.0  # the longest that a cached block is expected to take to reach the index


class UnindexedHolders(dict[bytes, dict["UnindexedPrefixes", None]]):
    """Maps a chain's first hash to all who have it, so that no job needs to search the fleet."""

    def holders(self, chain: Sequence[bytes], tokens: int) -> Iterator[str]:
        """The ids of the workers that have more than `tokens` tokens of `chain`."""
        if tokens // HASH_TOKENS < len(chain) and (found := self.get(chain[0])):
            digest = chain[tokens // HASH_TOKENS]
            yield from (each.worker for each in found if digest in each.counts)


class UnindexedPrefixes:
    """A multiset of one worker's hash chains."""

    def __init__(self, worker: str, holders: UnindexedHolders) -> None:
        self.worker, self._holders = worker, holders
        self.counts: Counter[bytes] = Counter()

    def add(self, chain: list[bytes]) -> None:
        if chain:
            self.counts.update(chain)
            self._holders.setdefault(chain[0], {})[self] = None

    def add_briefly(self, chain: list[bytes]) -> None:
        """Adds `chain` until the index can be expected to list it."""
        if chain:
            self.add(chain)
            asyncio.get_running_loop().call_later(INDEX_LAG_SECONDS, self.remove, chain)

    def remove(self, chain: list[bytes]) -> None:
        counts = self.counts
        for digest in chain:
            if (count := counts.pop(digest)) > 1:
                counts[digest] = count - 1
        if chain and chain[0] not in counts:
            del self._holders[chain[0]][self]
            if not self._holders[chain[0]]:
                del self._holders[chain[0]]

    def tokens_of(self, chain: Sequence[bytes]) -> int:
        """The number of leading tokens of `chain` that are in this set."""
        if not (self.counts and chain and chain[0] in self.counts):
            return 0
        return HASH_TOKENS * bisect_left(chain, True, key=lambda each: each not in self.counts)
