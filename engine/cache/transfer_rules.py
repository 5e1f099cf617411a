"""What a transfer must carry of each cache group, and where its receiver can go on."""

from collections.abc import Sequence

from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.group import CacheGroup


class TransferRules:
    """Decides which tokens a KV transfer carries, and where the receiving sequence resumes.

    Each cache group travels as a transfer of its own. In every method, `known` is the number of
    tokens that the receiver has before the transfer.
    """

    def __init__(self, groups: Sequence[CacheGroup], block_size: int) -> None:
        self._groups, self._block_size = groups, block_size

    def starts(self, known: int, end: int) -> list[int]:
        """Each group's first token to send, to take the receiver from `known` tokens to `end`."""
        return [group.first_needed(known, end) for group in self._groups]

    def is_all_or_nothing(self, known: int, end: int) -> bool:
        """True if the transfer from `known` to `end` skips tokens, so a part of it is of no use."""
        return max(self.starts(known, end)) > known

    def end(self, table: BlockTable, known: int, arrived: int, most: int) -> int:
        """Records a finished transfer, and returns the position, up to `most`, to resume from."""
        usable = min(g.usable_after_transfer(table, known, arrived, most) for g in self._groups)
        table.received_to = arrived if usable > known else known
        starts = enumerate(self.starts(known, table.received_to))
        table.whole_from = {group: -(-at // self._block_size) for group, at in starts if at > known}
        return usable

    def end_read(self, table: BlockTable, known: int, arrived: int) -> None:
        """Like `end`, for a read of whole blocks. It keeps them fit to serve as a prefix hit."""
        self.end(table, known, arrived, arrived)
        starts, size = self.starts(known, arrived), self._block_size
        table.whole_from = {group: starts[group] // size for group in table.whole_from}
        for group in self._groups:
            if not group.grows and arrived > known:  # a recurrent state becomes a snapshot
                table.groups[group.index][arrived // size - 1], table.state = table.state, 0
