"""Drafts by finding where a sequence's last tokens occurred before, and copying what followed."""

from itertools import cycle, islice

from baton.engine.sequence import Sequence
from baton.engine.speculation.proposer import Offer, Proposer

# The suffix lengths that are indexed, longest first. A single token predicts too little.
SIZES = (12, 5, 3, 2)
LONGEST_MEASURED = 16


class SuffixIndex:
    """A call costs in proportion to the tokens added since the last, whatever came before."""

    def __init__(self) -> None:
        self._ends: dict[int, int] = {}  # by an n-gram's hash: where it last ended
        self._next_end = 0

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """Where the longest indexed suffix last ended, and its full length. (0, 0) if none did."""
        self._index(tokens)
        for size in SIZES:
            end, length = self._ends.get(hash(tuple(tokens[-size:])), 0), 0
            while (
                length < min(end, LONGEST_MEASURED) and tokens[end - 1 - length] == tokens[~length]
            ):
                length += 1
            if length >= size:
                return end, length
        return 0, 0

    def _index(self, tokens: list[int]) -> None:
        """Every n-gram but those at the very end, after which nothing follows yet."""
        for size in SIZES:
            ends = range(max(self._next_end, size), len(tokens))
            if ends:
                columns = [tokens[ends.start - back : -back] for back in range(size, 0, -1)]
                self._ends.update(zip(map(hash, zip(*columns, strict=True)), ends, strict=True))
        self._next_end = len(tokens)


class NgramProposer(Proposer):
    def __init__(self, most_drafts: int | None) -> None:
        self.most_drafts = most_drafts or 7

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer | None:
        if seq.draft_index is None:
            seq.draft_index = SuffixIndex()
        end, length = seq.draft_index.match(seq.tokens)
        if not length:
            return None
        # The device is ahead by an unknown number of tokens, so the guess covers all it might be.
        ahead = seq.computed + seq.fed + 1 - len(seq.tokens)
        wanted = min(ahead + steps * (count + 1), seq.limit - len(seq.tokens))
        # A match that runs into the end of the sequence is a repeating pattern.
        return Offer(count, length, list(islice(cycle(seq.tokens[end : end + wanted]), wanted)))
