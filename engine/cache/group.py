"""A cache group: the layers that share a block table, and the policy for their blocks.

`CacheGroup` is the policy of full attention. Another kind of state overrides the answers to four
questions: which blocks do n tokens need (`entries_to_fill`, `needs_own_block`), from which prefixes
can a sequence go on (`find_prefix`), what may be freed (`release_behind`), and what must a
transfer carry (`first_needed`, `blocks_between`).
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, takewhile

from baton.engine.cache.block_pool import BlockPool, Key
from baton.engine.cache.block_table import BlockTable
from baton.proto.directory import Tier
from baton.proto.hashing import HASH_TOKENS
from baton.proto.steps import Patch

Hashes = Sequence[bytes]


class CacheGroup:
    grows = True  # it needs a new block for every `block_size` tokens
    needs_whole_prefix = True

    def __init__(self, index: int, block_size: int, pool: BlockPool, host_pool: BlockPool) -> None:
        self.index, self.block_size, self.pool, self.host_pool = index, block_size, pool, host_pool
        self._hashes_a_block = block_size // HASH_TOKENS
        self._changes: list[tuple[list[Key], Tier | None]] = []

    def held(self, table: BlockTable, first: int = 0) -> list[int]:
        """The blocks that `table` holds in this group, from its entry `first` on."""
        return list(filter(None, table.groups[self.index][first:]))

    # What a sequence needs.

    def entries_to_fill(self, length: int, num_tokens: int, is_hand_over: bool) -> int:
        """How many of the entries that extend a table to `num_tokens` need a block: the last."""
        return max(-(-num_tokens // self.block_size) - length, 0)

    def needs_own_block(self, table: BlockTable, position: int) -> bool:
        """True if the sequence needs one more block before it may write at `position`."""
        entry = position // self.block_size
        return entry < table.length and self.pool.is_shared(table.groups[self.index][entry])

    def use_own_block(self, table: BlockTable, position: int, block: int) -> int:
        """Puts that block in place. Returns the block to copy into it, still held, or 0."""
        entries, entry = table.groups[self.index], position // self.block_size
        original, entries[entry] = entries[entry], block
        return original

    def patch(self, table: BlockTable, row: int) -> Patch:
        """The entries that the sequence's row on the device still lacks."""
        first = table.num_mapped
        return Patch(row, first, table.groups[self.index][first:], self.index)

    # The prefix cache.

    def keys(self, hashes: Hashes, first: int, end: int) -> Iterator[Key]:
        width = self._hashes_a_block
        return zip(*[iter(hashes[first * width : end * width])] * width, strict=False)

    def has(self, key: Key) -> bool:
        """True if `key` is cached, on the device or on the host."""
        return key in self.pool or key in self.host_pool

    def find_prefix(
        self, hashes: Hashes, most: int, has: Callable[[Key], bool]
    ) -> tuple[int, list[Key]]:
        """The longest usable prefix of up to `most` blocks, and the last keys, which it needs."""
        keys = list(takewhile(has, self.keys(hashes, 0, most)))
        return len(keys), keys

    def publish(self, table: BlockTable, hashes: Hashes, end: int) -> None:
        """Offers the table's new entries before `end` for reuse."""
        first = max(table.num_published, table.whole_from.get(self.index, 0))
        self.store(table.groups[self.index][first:end], self.keys(hashes, first, end))

    def store(self, blocks: list[int], keys: Iterator[Key]) -> None:
        """Caches held blocks. A key is on the device or on the host, never on both."""
        new = self.pool.publish(blocks, keys)
        self.host_pool.discard(new)
        self.note_moved(new, "device")

    def note_moved(self, keys: list[Key], tier: Tier | None) -> None:
        self._changes.append((keys, tier))

    def take_changes(self) -> dict[bytes, Tier | None]:
        """The tier of each hash that has come, moved or gone (None), for the fleet's index."""
        changes: dict[bytes, Tier | None] = {}
        for keys, tier in self._changes:
            changes |= dict.fromkeys(chain.from_iterable(keys), tier)
        self._changes = []
        return changes

    # What may be freed.

    def release_behind(self, table: BlockTable, num_tokens: int) -> None:
        """Releases what no token from position `num_tokens` on will read."""

    # Transfers.

    def first_needed(self, known: int, end: int) -> int:
        """The first token whose state must be sent to take a sequence from `known` to `end`."""
        return known

    def blocks_between(self, table: BlockTable, start: int, end: int) -> list[int]:
        return table.groups[self.index][start // self.block_size : -(-end // self.block_size)]

    def can_lend(self, table: BlockTable, num_tokens: int) -> bool:
        """True if the table of a live sequence can serve its first `num_tokens` tokens."""
        return True

    def usable_after_transfer(self, table: BlockTable, known: int, arrived: int, most: int) -> int:
        """The position, up to `most`, from which a sequence can go on after a transfer."""
        return min(arrived, most)
