"""The policies of layers that attend only to recent tokens: a sliding window, or a chunk."""

from collections.abc import Callable

from baton.engine.cache.block_pool import BlockPool, Key
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.group import CacheGroup, Hashes


class SlidingWindowGroup(CacheGroup):
    """The cache group of sliding-window layers. Blocks behind the window are freed and not sent."""

    needs_whole_prefix = False

    def __init__(
        self, index: int, block_size: int, pool: BlockPool, host_pool: BlockPool, window: int
    ) -> None:
        super().__init__(index, block_size, pool, host_pool)
        self._window = window

    def entries_to_fill(self, length: int, num_tokens: int, is_hand_over: bool) -> int:
        first = max(length, self._first_entry(num_tokens)) if is_hand_over else length
        return super().entries_to_fill(first, num_tokens, is_hand_over)

    def find_prefix(
        self, hashes: Hashes, most: int, has: Callable[[Key], bool]
    ) -> tuple[int, list[Key]]:
        end = entry = most
        first = self._first_entry(end * self.block_size)
        while entry > first:
            entry -= 1
            if not has(*self.keys(hashes, entry, entry + 1)):  # every longer prefix needs it
                end, first = entry, self._first_entry(entry * self.block_size)
        return end, list(self.keys(hashes, first, end))

    def release_behind(self, table: BlockTable, num_tokens: int) -> None:
        entries = table.groups[self.index]
        behind = slice(self._first_entry(table.freed_at), self._first_entry(num_tokens))
        if blocks := entries[behind]:
            self.pool.release(list(filter(None, blocks)))
            entries[behind] = [0] * len(blocks)

    def first_needed(self, known: int, end: int) -> int:
        return max(known, end - self._window)

    def can_lend(self, table: BlockTable, num_tokens: int) -> bool:
        position = max(table.freed_at, table.received_to)
        return position <= max(self._window, num_tokens)

    def _first_entry(self, num_tokens: int) -> int:
        return self.first_needed(0, num_tokens) // self.block_size


class ChunkedGroup(SlidingWindowGroup):
    """The cache group of layers that attend within chunks of `window` positions, as in Llama 4."""

    def first_needed(self, known: int, end: int) -> int:
        # As under a sliding window, it keeps enough to compute the last token again.
        return max(known, (end - 1) // self._window * self._window)
