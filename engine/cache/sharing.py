"""Tells which first blocks two sequences both hold, so that attention may read them once."""

from collections.abc import Sequence
from itertools import compress
from operator import ne

from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.group import CacheGroup


class Sharing:
    def __init__(self, groups: Sequence[CacheGroup], block_size: int) -> None:
        self._groups, self._block_size = [group for group in groups if group.grows], block_size
        self._whole = next((group.index for group in groups if group.needs_whole_prefix), None)

    def block_at(self, table: BlockTable, position: int) -> int:
        """The block that tables must have in common to share that position. 0 if there is none."""
        entry = position // self._block_size
        if self._whole is None or entry >= table.length:
            return 0
        return table.groups[self._whole][entry]

    def common_tokens(self, first: BlockTable, second: BlockTable, most: int, limit: int) -> int:
        """The tokens, up to `most`, in whole blocks that both hold. Neither outgrows `limit`.

        Equal contents would not do, since one table's blocks may be freed while a step reads them.
        """
        end = most // self._block_size
        for group in self._groups:
            # A window that is never outgrown may run as full attention, so its blocks count too.
            if not group.first_needed(0, limit):
                differ = map(ne, first.groups[group.index], second.groups[group.index])
                end = next(compress(range(end), differ), end)
        return end * self._block_size
