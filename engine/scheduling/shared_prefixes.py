"""Finds the decoding sequences that hold the same first blocks, for cascade attention."""

from itertools import compress, pairwise
from operator import ne

from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.manager import CacheManager
from baton.engine.scheduling.sequence import Sequence

LEAST_TOKENS = 512  # a shorter prefix takes no longer to read again than its merge would


class SharedPrefixes:
    def __init__(self, cache: CacheManager) -> None:
        self._block_size, self._probe = cache.block_size, cache.blocks_for(LEAST_TOKENS) - 1
        self._groups = [group for group in cache.groups if group.grows]
        self._whole = next((g.index for g in self._groups if g.needs_whole_prefix), None)
        # The last step's neighbours, by the ids of their tables, which are held to keep those ids.
        # A table's whole blocks stay in place, and a preempted sequence gets a new table.
        self._known: dict[tuple[int, int], tuple[int, BlockTable, BlockTable]] = {}

    def arrange(self, decodes: list[Sequence]) -> dict[Sequence, int]:
        """The sequences in a new order, each with the tokens that it shares with the one before."""
        runs: dict[int, list[Sequence]] = {}
        for seq in decodes:
            if seq.block_table.length > self._probe and self._whole is not None:
                runs.setdefault(seq.block_table.groups[self._whole][self._probe], []).append(seq)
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
        """Equal contents would not do: one row's blocks may be freed while the step reads them."""
        end = min(first.num_computed_tokens, second.num_computed_tokens) // self._block_size
        for group in self._groups:
            # A window that is never outgrown may run as full attention, so its blocks count too.
            if not group.first_needed(0, max(first.limit, second.limit)):
                a, b = (seq.block_table.groups[group.index] for seq in (first, second))
                end = next(compress(range(end), map(ne, a, b)), end)
        return end * self._block_size if end > self._probe else 0
