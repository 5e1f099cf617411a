"""The cache manager: the one door to all cache groups, for scheduling and for transfers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple

from baton.engine.cache.block_pool import Key
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.draft_reads import DraftReads
from baton.engine.cache.group import CacheGroup, Hashes
from baton.engine.cache.host_tier import HostTier
from baton.engine.cache.layout import CacheLayout
from baton.engine.cache.marks import Marks
from baton.engine.cache.memory import make_memory
from baton.engine.cache.recurrent import RecurrentGroup
from baton.engine.cache.sharing import Sharing
from baton.engine.cache.sliding_window import ChunkedGroup, SlidingWindowGroup
from baton.engine.cache.transfer_rules import TransferRules
from baton.proto.directory import Tier
from baton.proto.hashing import HASH_TOKENS
from baton.proto.steps import BlockCopy, Patch

# A reply's snapshot doubles a sequence's state, so it is left out while more than this is held.
_MOST_USAGE_FOR_REPLIES = 0.75

# What fills a sequence's new blocks: steps here, a borrowed prefix and then steps, or a hand-over.
Filling = Literal["compute", "borrow", "hand-over"]


class Prefix(NamedTuple):
    """A prefix hit."""

    length: int = 0  # in blocks
    keys: Sequence[list[Key]] = ()  # by group: those of its last blocks, as many as are needed


class CacheManager:
    def __init__(
        self,
        layout: CacheLayout,
        num_slabs: int,
        num_host_slabs: int = 0,
        *,
        caching: bool = True,
        has_draft: bool = False,
    ) -> None:
        """`has_draft`: a draft keeps KV in the first group, and may read tokens late."""
        self.layout, self.block_size, self.num_slabs = layout, layout.block_size, num_slabs
        self._caching, self._has_host_tier = caching, num_host_slabs > 0
        self._memory = make_memory(num_slabs, layout.blocks_per_slab)
        host_memory = make_memory(num_host_slabs, layout.blocks_per_slab)
        self.groups: list[CacheGroup] = []
        self._recurrent: RecurrentGroup | None = None
        for index, policy in enumerate(layout.policies):
            common = index, self.block_size, self._memory.pools[index], host_memory.pools[index]
            if policy.is_recurrent:
                self._recurrent = RecurrentGroup(*common)
                self.groups.append(self._recurrent)
            elif policy.window:
                kind = ChunkedGroup if policy.chunked else SlidingWindowGroup
                self.groups.append(kind(*common, policy.window))
            else:
                self.groups.append(CacheGroup(*common))
        self._freeing = [group for group in self.groups if not group.needs_whole_prefix]
        self._host_tier = HostTier(host_memory, self.groups)
        self.take_moves = self._host_tier.take_moves
        # Marks act in the larger tier, which decides how long a conversation lasts.
        larger = (host_memory, num_host_slabs) if num_host_slabs > num_slabs else None
        self.marks = Marks(*larger or (self._memory, num_slabs), layout.blocks_per_slab)
        # True if a step destroys the state that it starts from.
        self.writes_in_place = layout.has_recurrent_state
        self._epoch = 0  # the number of resets
        self.draft = DraftReads(self.block_size, has_draft)
        self.transfers = TransferRules(self.groups, self.block_size)
        self.sharing = Sharing(self.groups, self.block_size)

    # Sizes.

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def num_whole_blocks(self, counts: Sequence[int] | None = None) -> int:
        """In the unit that users know: blocks by group, or else the whole pool."""
        if counts is None:
            return math.floor(self.layout.whole_blocks(self.num_slabs))
        whole = self.layout.whole_blocks(self.layout.slabs_filled(counts))
        return min(math.ceil(whole), self.num_whole_blocks())

    @property
    def num_held(self) -> list[int]:
        return [group.pool.num_held for group in self.groups]

    def share_of_pool(self, length: int, num_tokens: int, filling: Filling) -> float:
        """The part of the pool that a transfer into a table of `length` entries reserves."""
        counts = (
            group.entries_to_fill(length, num_tokens, filling == "hand-over") + (not group.grows)
            for group in self.groups
        )
        pairs = zip(counts, self.layout.blocks_per_slab, strict=True)
        return sum(count / per_slab for count, per_slab in pairs) / self.num_slabs

    # Allocating and freeing.

    def allocate(
        self,
        table: BlockTable,
        prefix: Prefix,
        num_computed: int,
        num_tokens: int,
        filling: Filling,
        headroom: int = 0,
    ) -> list[BlockCopy] | None:
        """Gives a sequence blocks for all its tokens, or else nothing and returns None.

        An empty table starts with `prefix`. `headroom` whole blocks must stay free. Returns the
        copies that the next step must begin with, which go to `release_copies` when it has ended.
        """
        position, length = num_computed or prefix.length * self.block_size, table.length
        fills = [
            group.entries_to_fill(length + prefix.length, num_tokens, filling == "hand-over")
            for group in self.groups
        ]
        owns = [group.needs_own_block(table, position) for group in self.groups]
        counts = [fill + own for fill, own in zip(fills, owns, strict=True)]
        if (taken := self._take(prefix, counts, headroom)) is None:
            return None
        hits, new = taken
        if not table:
            self._place(table, prefix.length, hits)
        copies = []
        for group, own, blocks in zip(self.groups, owns, new, strict=True):
            if own and (source := group.use_own_block(table, position, block := blocks.pop())):
                if filling == "compute":
                    group.pool.hold([block])
                    copies.append(BlockCopy(group.index, source, block))
                else:  # the transfer overwrites all of it
                    group.pool.release([source])
        self._extend(table, self.blocks_for(num_tokens), new)
        table.num_mapped = 0
        return copies

    def fits(self, counts: Sequence[int], headroom: int) -> bool:
        """True if that many blocks are free, by group, and `headroom` whole blocks besides."""
        return self._memory.fits([counts[g.index] + headroom * g.grows for g in self.groups])

    def release_copies(self, copies: Iterable[BlockCopy]) -> None:
        for group, *blocks in copies:
            self.groups[group].pool.release(blocks)

    def grow(self, wanted: Iterable[tuple[BlockTable, int]]) -> bool:
        """Extends each table to hold its number of tokens. If that does not fit, extends none."""
        size = self.block_size
        short = [(t, -(-tokens // size)) for t, tokens in wanted if tokens > t.length * size]
        if not short:
            return True
        total = sum(length - table.length for table, length in short)
        if not self._memory.fits(counts := [total * group.grows for group in self.groups]):
            return False
        sources = list(map(iter, self._allocate(counts)))
        for table, length in short:
            more = length - table.length
            self._extend(table, length, [list(islice(source, more)) for source in sources])
        return True

    def share(self, table: BlockTable, num_tokens: int) -> BlockTable:
        """Another table that holds the same blocks for the first `num_tokens` tokens."""
        length = self.blocks_for(num_tokens)
        entries = [each[:length] for each in table.groups]
        copy = replace(table, groups=entries, length=length, reply_snapshot=0)
        for group in self.groups if copy else ():
            group.pool.hold(group.held(copy))
        return copy if copy else BlockTable()

    def truncate(self, table: BlockTable, num_tokens: int) -> BlockTable:
        """Releases the blocks after the first `num_tokens` tokens, and returns what is left."""
        table.length = min(self.blocks_for(num_tokens), table.length)
        for group, entries in zip(self.groups, table.groups, strict=False):
            group.pool.release(group.held(table, table.length))
            del entries[table.length :]
        return table if table else BlockTable()

    def release_behind(self, table: BlockTable, num_tokens: int) -> None:
        """Releases what later tokens do not read. No step in flight feeds an earlier token."""
        if self._freeing and num_tokens > table.freed_at:
            for group in self._freeing:
                group.release_behind(table, num_tokens)
            table.freed_at = num_tokens

    def take_patches(self, table: BlockTable, row: int) -> list[Patch]:
        """What the sequence's row on the device lacks of its table."""
        patches = [group.patch(table, row) for group in self.groups]
        table.num_mapped = table.length
        return patches

    # The prefix cache.

    def may_have_prefix(self, first_hashes: Hashes) -> bool:
        """False if the hashes of a prompt's first block show that none of it is cached."""
        group = self.groups[0]
        return not group.needs_whole_prefix or any(map(group.has, group.keys(first_hashes, 0, 1)))

    def find_prefix(self, hashes: Hashes, most: int, on_device: bool = False) -> Prefix:
        """The longest prefix, of up to `most` blocks, that all groups could go on from."""
        on_device |= not self._has_host_tier
        tests = [group.pool.__contains__ if on_device else group.has for group in self.groups]
        return self.find_prefix_in(hashes, most, tests)

    def find_prefix_in(
        self, hashes: Hashes, most: int, has: Sequence[Callable[[Key], bool]]
    ) -> Prefix:
        """Like `find_prefix`, among the blocks for which their group's entry of `has` is true."""
        found: list[list[Key]] = []
        while len(found) < len(self.groups):
            length, keys = self.groups[len(found)].find_prefix(hashes, most, has[len(found)])
            # A shorter prefix may need other blocks of the groups that have already answered.
            found, most = [*found, keys] if length == most or not found else [], length
        return Prefix(most, found)

    def num_host_tokens(self, prefix: Prefix) -> int:
        """About how many tokens of a prefix hit must come from host memory."""
        if not (self._has_host_tier and prefix.length):
            return 0
        pairs = zip(self.groups, prefix.keys, strict=True)
        hosted = sum(key not in group.pool for group, keys in pairs for key in keys)
        return prefix.length * self.block_size * hosted // sum(map(len, prefix.keys))

    def find_to_lend(self, hashes: Hashes, most: int, headroom: int) -> BlockTable:
        """A table of the longest cached prefix, whose blocks are not held.

        The prefix first comes back from host memory, as far as `headroom` whole blocks stay free.
        """
        if self._has_host_tier and not self._bring_back(hashes, most, headroom):
            spare = self.num_whole_blocks() - self.num_whole_blocks(self.num_held) - headroom
            self._bring_back(hashes, max(min(most, spare), 0), headroom)
        prefix, table = self.find_prefix(hashes, most, on_device=True), BlockTable()
        self._place(table, prefix.length, self._look_up(prefix))
        return table

    def can_lend(self, table: BlockTable, num_tokens: int) -> bool:
        """True if the table of a live sequence can serve its first `num_tokens` tokens."""
        is_current = table.epoch == self._epoch
        return is_current and all(group.can_lend(table, num_tokens) for group in self.groups)

    def publish(self, table: BlockTable, hashes: Hashes, end: int) -> None:
        """Offers the table's entries before `end` for reuse."""
        if self._may_publish(table):
            for group in self.groups:
                group.publish(table, hashes, end)
        table.num_published = end

    def reset(self) -> None:
        """Empties the prefix cache. Sequences keep their blocks, but will never offer them."""
        self._epoch += 1
        self.marks.clear()
        for group in self.groups:
            group.note_moved(group.pool.clear() + group.host_pool.clear(), None)

    def take_changes(self) -> dict[bytes, Tier | None]:
        """For the fleet's index, which lists the first group: the one that keeps the most."""
        first, *_ = [group.take_changes() for group in self.groups]
        return first

    # Snapshots. Only a cache that `writes_in_place` has any.

    def plan_snapshots(
        self, table: BlockTable, hashes: Hashes, start: int, num_tokens: int, last: int
    ) -> None:
        """Reserves snapshots, as far as memory allows, for a sequence that starts to run.

        It computes from `start` on, has `num_tokens` tokens, and gets to position `last` at most.
        """
        table.chunk_ends, table.reply_from = (), num_tokens
        if (group := self._recurrent) is None or not self._may_publish(table):
            return
        one = [int(each is group) for each in self.groups]
        for position in reversed(group.snapshot_positions(hashes, start, num_tokens)):
            if self._memory.fits(one):
                (block,) = self._allocate(one)[group.index]
                table.groups[group.index][position // self.block_size - 1] = block
                table.chunk_ends = (position, *table.chunk_ends)
        completes_block = last - last % self.block_size >= num_tokens
        usage = self.layout.slabs_filled(self.num_held) / self.num_slabs
        is_wanted = completes_block and usage <= _MOST_USAGE_FOR_REPLIES
        if is_wanted and not table.reply_snapshot and self._memory.fits(one):
            (table.reply_snapshot,) = self._allocate(one)[group.index]

    def publish_reply(self, table: BlockTable, hashes: Hashes, num_computed: int) -> None:
        """Offers the snapshot at the last whole block of a sequence that has stopped running."""
        position = num_computed - num_computed % self.block_size
        is_taken = table.reply_snapshot and position >= table.reply_from
        # The device may have run ahead of a cancelled sequence, to tokens that the host never read.
        is_taken = is_taken and position <= len(hashes) * HASH_TOKENS
        if self._recurrent and is_taken and self._may_publish(table):
            self._recurrent.store_snapshot(table.reply_snapshot, hashes, position)

    def _may_publish(self, table: BlockTable) -> bool:
        # After a reset, even a sequence's later blocks are computed from its earlier ones.
        return self._caching and table.epoch == self._epoch

    def _allocate(self, counts: Sequence[int]) -> list[list[int]]:
        blocks = self._memory.allocate(counts)
        self.draft.forget(blocks[0])
        return blocks

    def _look_up(self, prefix: Prefix) -> list[list[int]]:
        """By group, the prefix's blocks on the device. 0 for one that is in host memory."""
        pairs = zip(self.groups, prefix.keys or [[]] * len(self.groups), strict=True)
        return [list(map(group.pool.block_of, keys)) for group, keys in pairs]

    def _take(
        self, prefix: Prefix, counts: Sequence[int], headroom: int
    ) -> tuple[list[list[int]], list[list[int]]] | None:
        """Holds the blocks of `prefix` and `counts` new ones, both by group, if they fit."""
        groups, hits = self.groups, self._look_up(prefix)
        present = [list(filter(None, blocks)) for blocks in hits]
        for group, blocks in zip(groups, present, strict=True):
            group.pool.hold(blocks)
        counts = [count + blocks.count(0) for count, blocks in zip(counts, hits, strict=True)]
        if not self.fits(counts, headroom):
            for group, blocks in zip(groups, present, strict=True):
                group.pool.release(blocks)
            return None

        hosted = []
        for group in (group for group in groups if 0 in hits[group.index]):
            keys = [key for key in prefix.keys[group.index] if key not in group.pool]
            # They are held first, or the evictions that make room for them might push them out.
            group.host_pool.hold(places := list(map(group.host_pool.block_of, keys)))
            hosted.append((group, keys, places))
        new = self._allocate(counts)
        for group, keys, places in hosted:
            self._host_tier.restore(group, keys, places, new[group.index][: len(keys)])
            del new[group.index][: len(keys)]
        return self._look_up(prefix) if hosted else hits, new

    def _bring_back(self, hashes: Hashes, most: int, headroom: int) -> bool:
        prefix = self.find_prefix(hashes, most)
        if (taken := self._take(prefix, [0] * len(self.groups), headroom)) is not None:
            for group, blocks in zip(self.groups, taken[0], strict=True):
                group.pool.release(blocks)
        return taken is not None

    def _place(self, table: BlockTable, length: int, hits: list[list[int]]) -> None:
        table.groups = [[0] * (length - len(blocks)) + blocks for blocks in hits]
        table.length = table.num_published = length
        table.epoch, table.freed_at = self._epoch, length * self.block_size

    def _extend(self, table: BlockTable, length: int, new: list[list[int]]) -> None:
        if (more := length - table.length) > 0:
            for entries, blocks in zip(table.groups, new, strict=True):
                entries += [0] * (more - len(blocks)) + blocks
            table.length = length
