"""The policy of layers whose state has a fixed size, and is overwritten by every token.

A block holds one whole state. A running sequence owns one, `BlockTable.state`. A snapshot is an
immutable copy, cached under the key of the block of tokens at whose end it was taken. It is that
block's entry in the table, and most entries are 0.

The device takes the snapshots: when a state passes the end of a block whose entry is not 0, it is
stored there too. A state takes in only tokens that are certain, so it may be a step behind.
"""

from collections import Counter
from itertools import takewhile

from baton.engine.cache.block_pool import BlockPool, Key
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.group import Hashes
from baton.engine.cache.sliding_window import SlidingWindowGroup
from baton.proto.directory import Tier
from baton.proto.hashing import HASH_TOKENS
from baton.proto.steps import Patch, RowState

# A chat's next turn may render the end of this prompt differently, as when a template drops the
# opening of a reasoning block. So the prompt's snapshot lies at least this far before its end.
GENERATION_PROMPT_TOKENS = 16
# A long prompt also has snapshots at even distances: this far apart, or further if it is very long.
_SPARSE_TOKENS, _MOST_SPARSE = 4096, 8


class RecurrentGroup(SlidingWindowGroup):
    """The cache group of recurrent layers.

    For prefix hits, freeing and transfers, a state is like a window of one token.
    """

    grows = False

    def __init__(self, index: int, block_size: int, pool: BlockPool, host_pool: BlockPool) -> None:
        super().__init__(index, block_size, pool, host_pool, window=1)
        # Of each cached snapshot: the hashes of its whole prefix, and its tier.
        self._prefixes: dict[Key, Hashes] = {}
        self._tiers: dict[Key, Tier] = {}
        # By tier and hash: the number of snapshots whose prefix includes it.
        self._covered: dict[Tier, Counter[bytes]] = {"device": Counter(), "host": Counter()}
        self._changed: dict[bytes, None] = {}

    def held(self, table: BlockTable, first: int = 0) -> list[int]:
        own = () if first else (table.state, table.reply_snapshot)
        return [*super().held(table, first), *filter(None, own)]

    def entries_to_fill(self, length: int, num_tokens: int, is_hand_over: bool) -> int:
        return 0

    def needs_own_block(self, table: BlockTable, position: int) -> bool:
        return not table.state or self.pool.is_shared(table.state)

    def use_own_block(self, table: BlockTable, position: int, block: int) -> int:
        original, table.state = table.state, block
        if not original and position:  # after a prefix hit
            original = self._snapshot_at(table, position)
            self.pool.hold([original])
        return original

    def patch(self, table: BlockTable, row: int) -> Patch:
        """The entries that the row on the device still lacks. A `RowState` comes before them."""
        first, entries = table.num_mapped, table.groups[self.index]
        values = [
            table.reply_snapshot if (at + 1) * self.block_size >= table.reply_from else entries[at]
            for at in range(first, table.length)
        ]
        if first:
            return Patch(row, len(RowState._fields) + first, values, self.index)
        return Patch(row, 0, [*RowState(table.state), *values], self.index)

    def snapshot_positions(self, hashes: Hashes, start: int, num_tokens: int) -> list[int]:
        """Where later requests may branch off a prompt that is computed from `start` on."""
        size = self.block_size
        last = (num_tokens - GENERATION_PROMPT_TOKENS) // size * size
        # It leaves the path to an earlier snapshot here, as after a shared system prompt.
        branch = len(list(takewhile(self._tier_of, hashes))) * HASH_TOKENS // size * size
        distance = _SPARSE_TOKENS * -(-num_tokens // (_SPARSE_TOKENS * _MOST_SPARSE))
        wanted = {last, min(branch, last), *range(distance, last, distance)}
        return sorted(at for at in wanted if at > start and not self.has(self._key_at(hashes, at)))

    def publish(self, table: BlockTable, hashes: Hashes, end: int) -> None:
        first = table.num_published
        for entry, block in enumerate(table.groups[self.index][first:end], first):
            if block:
                self.store_snapshot(block, hashes, (entry + 1) * self.block_size)

    def store_snapshot(self, block: int, hashes: Hashes, position: int) -> None:
        key = self._key_at(hashes, position)
        self._prefixes[key] = hashes[: position // HASH_TOKENS]
        self.store([block], iter([key]))

    def note_moved(self, keys: list[Key], tier: Tier | None) -> None:
        for key in keys:
            prefix = self._prefixes[key]
            if old := self._tiers.pop(key, None):
                covered = self._covered[old]
                covered.subtract(prefix)
                for digest in [digest for digest in prefix if not covered[digest]]:
                    del covered[digest]
            if tier:
                self._tiers[key] = tier
                self._covered[tier].update(prefix)
            else:
                del self._prefixes[key]
            self._changed |= dict.fromkeys(prefix)

    def take_changes(self) -> dict[bytes, Tier | None]:
        """The tier of each hash that has changed, for the fleet's index.

        The index looks a prefix up from its start, so a snapshot lists all hashes before it.
        """
        changed, self._changed = self._changed, {}
        return {digest: self._tier_of(digest) for digest in changed}

    def blocks_between(self, table: BlockTable, start: int, end: int) -> list[int]:
        return [table.state or self._snapshot_at(table, end)] if start < end else []

    def can_lend(self, table: BlockTable, num_tokens: int) -> bool:
        return False  # the next step overwrites it

    def usable_after_transfer(self, table: BlockTable, known: int, arrived: int, most: int) -> int:
        if known < arrived <= most:
            return arrived
        # A state cannot be taken back by a token, so the sequence returns to its prefix hit.
        self.pool.release([table.state])
        table.state = 0
        return min(known, most)

    def _snapshot_at(self, table: BlockTable, position: int) -> int:
        return table.groups[self.index][position // self.block_size - 1]

    def _key_at(self, hashes: Hashes, position: int) -> Key:
        end = position // self.block_size
        return next(self.keys(hashes, end - 1, end))

    def _tier_of(self, digest: bytes) -> Tier | None:
        return next((tier for tier, covered in self._covered.items() if digest in covered), None)
