"""Puts decoding sequences that share a prefix next to each other, for cascade attention."""

from itertools import pairwise

from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.sharing import Sharing
from baton.engine.scheduling.sequence import Sequence

LEAST_TOKENS = 512  # a shorter prefix takes no longer to read again than its merge would


class SharedPrefixes:
    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        # The last step's neighbours, by the ids of their tables, which are held to keep those ids.
        # A table's whole blocks stay in place, and a preempted sequence gets a new table.
        self._known: dict[tuple[int, int], tuple[int, BlockTable, BlockTable]] = {}

    def arrange(self, decodes: list[Sequence]) -> dict[Sequence, int]:
        """The sequences in a new order, each with the tokens that it shares with the one before."""
        runs: dict[int, list[Sequence]] = {}
        for seq in decodes:
            if block := self._sharing.block_at(seq.block_table, LEAST_TOKENS - 1):
                runs.setdefault(block, []).append(seq)
        arranged: dict[Sequence, int] = dict.fromkeys(decodes, 0)
        known, self._known = self._known, {}
        for run in (run for run in runs.values() if len(run) > 1):
            arranged[run[0]] = arranged.pop(run[0])
            for before, seq in pairwise(run):
                key = id(a := before.block_table), id(b := seq.block_table)
                self._known[key] = known.get(key) or (self._common_tokens(before, seq), a, b)
                del arranged[seq]
                arranged[seq] = self._known[key][0]
        return arranged

    def _common_tokens(self, first: Sequence, second: Sequence) -> int:
        most = min(first.num_computed_tokens, second.num_computed_tokens)
        limit = max(first.limit, second.limit)
        tokens = self._sharing.common_tokens(first.block_table, second.block_table, most, limit)
        return tokens if tokens >= LEAST_TOKENS else 0
