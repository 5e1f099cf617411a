"""Drafts by finding where a sequence's last tokens occurred before, and copying what followed."""

from collections import ChainMap
from itertools import cycle, islice

from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.proposer import CATCH_UP_TOKENS, Offer, Proposer

# The suffix lengths that are indexed, longest first. A single token predicts too little.
SIZES = (12, 5, 3, 2)
LONGEST_MEASURED = 16


class SuffixIndex:
    """Where each n-gram last ended. Extending the index costs only the new tokens."""

    def __init__(self, start: int = 0) -> None:
        self.ends: dict[int, int] = {}  # by the n-gram's hash
        self.stop = start  # the first end that is not indexed yet

    def extend(self, tokens: list[int], stop: int) -> None:
        for size in SIZES:
            if ends := range(max(self.stop, size), stop):
                columns = [tokens[ends.start - back : stop - back] for back in range(size, 0, -1)]
                self.ends.update(zip(map(hash, zip(*columns, strict=True)), ends, strict=True))
        self.stop = stop


def match(tokens: list[int], *indexes: SuffixIndex) -> tuple[int, int]:
    """Where the longest indexed suffix last ended, and its full length. (0, 0) if none did."""
    ends = ChainMap(*(index.ends for index in indexes))
    for size in SIZES:
        end, length = ends.get(hash(tuple(tokens[-size:])), 0), 0
        while length < min(end, LONGEST_MEASURED) and tokens[end - 1 - length] == tokens[~length]:
            length += 1
        if length >= size:
            return end, length
    return 0, 0


class NgramProposer(Proposer):
    def __init__(self, most_drafts: int | None) -> None:
        self.most_drafts = most_drafts or 7

    def unread(self, seq: Sequence) -> int:
        output, prompt = _indexes(seq)
        return seq.prompt_length - prompt.stop + len(seq.tokens) - output.stop

    def offer(self, seq: Sequence, count: int, steps: int) -> Offer | None:
        output, prompt = _indexes(seq)
        # An n-gram at the very end is left out, because nothing follows it yet.
        for index, stop in ((prompt, seq.prompt_length), (output, len(seq.tokens))):
            index.extend(seq.tokens, min(stop, index.stop + CATCH_UP_TOKENS))
        end, length = match(seq.tokens, output, prompt)
        if not length:
            return None
        # The device is ahead by an unknown number of tokens, so the guess covers all it might be.
        ahead = seq.num_computed_tokens + seq.num_in_flight_tokens + 1 - len(seq.tokens)
        wanted = min(ahead + steps * (count + 1), seq.limit - len(seq.tokens))
        # A match that runs into the end of the sequence is a repeating pattern.
        return Offer(count, length, list(islice(cycle(seq.tokens[end : end + wanted]), wanted)))


def _indexes(seq: Sequence) -> tuple[SuffixIndex, SuffixIndex]:
    """The index of the sequence's output, and that of its prompt, which all choices share."""
    if seq.draft_notes is None:
        prompt = seq.shared_notes.setdefault("ngrams", SuffixIndex())
        seq.draft_notes = SuffixIndex(seq.prompt_length), prompt
    indexes: tuple[SuffixIndex, SuffixIndex] = seq.draft_notes
    return indexes
