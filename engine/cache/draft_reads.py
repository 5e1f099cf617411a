"""Which blocks of the first cache group have a draft's KV. Blocks are cached with it or without."""

from collections.abc import Iterable
from itertools import takewhile

from baton.engine.cache.block_table import BlockTable


class DraftReads:
    def __init__(self, block_size: int, has_draft: bool) -> None:
        self._block_size, self._has_draft = block_size, has_draft
        self._blocks: set[int] = set()

    def note_read(self, table: BlockTable, start: int, end: int) -> None:
        """Records that the draft has read the tokens from `start` to `end`, and all before them."""
        first, last = start // self._block_size, end // self._block_size
        if self._has_draft and first < last:
            self._blocks.update(table.groups[0][first:last])

    def forget(self, blocks: Iterable[int]) -> None:
        """Forgets the draft's KV in blocks that have been allocated anew."""
        if self._blocks:
            self._blocks.difference_update(blocks)

    def has_read(self, blocks: Iterable[int]) -> bool:
        return self._has_draft and self._blocks.issuperset(blocks)

    def num_read(self, table: BlockTable, num_computed: int) -> int:
        """How many of a table's first tokens the draft need not read."""
        if not self._has_draft:
            return num_computed
        return len(list(takewhile(self._blocks.__contains__, table.groups[0]))) * self._block_size
