"""One tier of memory, the device's or the host's, which all cache groups draw on.

The groups' blocks differ in size. So the memory is cut into equal slabs, each of which holds a
whole number of any group's blocks. A group takes slabs as it needs them, and any group may take
over a slab in which no block is held. With a single group, a slab is just a block.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence

from baton.engine.cache.block_pool import BlockPool

# While fewer slabs than this share are idle, a group evicts within its own slabs before it takes
# another. Otherwise scattered blocks would in time pin every slab, and starve the other groups.
_IDLE_SHARE = 1 / 16


class Memory:
    """The memory of a model with one cache group. Counts of blocks go by group."""

    def __init__(self, num_slabs: int) -> None:
        self.pools: Sequence[BlockPool] = [BlockPool(num_slabs)]
        # It runs before each allocation, and removes marks until `fits_beside_marks` holds.
        self.make_way: Callable[[Sequence[int]], None] = lambda counts: None

    def num_available(self, group: int) -> int:
        """The most blocks that `group` could allocate, if no other did."""
        return self.pools[group].num_free

    def fits(self, counts: Sequence[int]) -> bool:
        return counts[0] <= self.pools[0].num_free

    def fits_beside_marks(self, counts: Sequence[int]) -> bool:
        return counts[0] <= self.pools[0].num_free_unmarked

    def allocate(self, counts: Sequence[int]) -> list[list[int]]:
        """Holds new blocks for each group. The caller has checked `fits`."""
        self.make_way(counts)
        return self._allocate(counts)

    def _allocate(self, counts: Sequence[int]) -> list[list[int]]:
        return [pool.allocate(count) for pool, count in zip(self.pools, counts, strict=True)]


class SlabMemory(Memory):
    """The memory of a model with several cache groups."""

    pools: Sequence["_SlabPool"]

    def __init__(self, num_slabs: int, blocks_per_slab: Sequence[int]) -> None:
        super().__init__(0)
        # Slabs in which no block is held: empty ones first, then the least recently used.
        self._idle = OrderedDict.fromkeys(range(1, num_slabs + 1))
        self._spared: set[int] = set()  # those that would be idle, but have a marked block
        self._reserve = int(num_slabs * _IDLE_SHARE)
        self.pools = [_SlabPool(num_slabs, n, self._idle, self._spared) for n in blocks_per_slab]

    def num_available(self, group: int) -> int:
        pool = self.pools[group]
        return pool.num_free + (len(self._idle) + len(self._spared)) * pool.blocks_per_slab

    def fits(self, counts: Sequence[int]) -> bool:
        needed = sum(map(_SlabPool.slabs_needed, self.pools, counts))
        return needed <= len(self._idle) + len(self._spared)

    def fits_beside_marks(self, counts: Sequence[int]) -> bool:
        return sum(map(_SlabPool.slabs_needed_beside_marks, self.pools, counts)) <= len(self._idle)

    def _allocate(self, counts: Sequence[int]) -> list[list[int]]:
        needed = list(map(_SlabPool.slabs_needed_beside_marks, self.pools, counts))
        spare = max(len(self._idle) - sum(needed) - self._reserve, 0)
        for pool, count, least in zip(self.pools, counts, needed, strict=True):
            # An idle slab's cached blocks are older than those beside blocks that are in use.
            extra = min(pool.slabs_wanted(count) - least, spare)
            spare -= extra
            for _ in range(least + extra):
                slab = next(iter(self._idle))
                for owner in self.pools:
                    if owner is not pool:
                        owner.vacate(slab)
                pool.pin(slab, evict_first=True)
        return super()._allocate(counts)


class _SlabPool(BlockPool):
    """One cache group's pool of blocks, in slabs that all groups draw on.

    Only the blocks of pinned slabs, those with a held block, count as empty or evictable.
    """

    def __init__(
        self, num_slabs: int, blocks_per_slab: int, idle: OrderedDict[int, None], spared: set[int]
    ) -> None:
        super().__init__((num_slabs + 1) * blocks_per_slab - 1)  # slab 0 is for padding
        self._empty.clear()
        self.blocks_per_slab, self._idle, self._spared_slabs = blocks_per_slab, idle, spared
        self._holds: dict[int, int] = {}  # by pinned slab: the holders of its blocks, added up
        self._cached_slabs: set[int] = set()  # idle slabs that have cached blocks of this group
        self._last_used, self._clock = [0] * len(self._holders), itertools.count(1)

    @property
    def num_held(self) -> int:
        return len(self._holds) * self.blocks_per_slab - self.num_free

    def slabs_needed(self, count: int) -> int:
        """The slabs that the pool must gain before it can allocate `count` blocks."""
        return max(-((self.num_free - count) // self.blocks_per_slab), 0)

    def slabs_needed_beside_marks(self, count: int) -> int:
        return self.slabs_needed(count + len(self._spared))

    def slabs_wanted(self, count: int) -> int:
        """The slabs that it must gain to allocate them with no eviction in its pinned slabs."""
        return max(-((len(self._empty) - count) // self.blocks_per_slab), 0)

    def vacate(self, slab: int) -> None:
        """Evicts whatever this group has cached in an idle slab."""
        if slab in self._cached_slabs:
            self._cached_slabs.remove(slab)
            self._evict(self._cached_in(slab))

    def pin(self, slab: int, evict_first: bool = False) -> None:
        """Takes an idle slab. The caller goes on to hold one of its blocks."""
        self._idle.pop(slab, None)
        self._cached_slabs.discard(slab)
        self._holds[slab] = 0
        self._empty += [block for block in self._blocks(slab)[::-1] if block not in self._keys]
        cached = self._cached_in(slab)
        if slab in self._spared_slabs:
            self._spared_slabs.remove(slab)
            self._spared.update(block for block in cached if self._keys[block] in self._marks)
            cached = [block for block in cached if block not in self._spared]
        self._evictable.update(dict.fromkeys(cached))
        for block in reversed(cached) if evict_first else ():
            self._evictable.move_to_end(block, last=False)

    def allocate(self, count: int) -> list[int]:
        blocks = super().allocate(count)
        for block in blocks:
            self._holds[block // self.blocks_per_slab] += 1
        return blocks

    def hold(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if (slab := block // self.blocks_per_slab) not in self._holds:
                self.pin(slab)
            self._holds[slab] += 1
        super().hold(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        super().release(blocks)
        size, num_pinned = self.blocks_per_slab, len(self._holds)
        for block in reversed(blocks):
            self._last_used[block] = next(self._clock)
            self._holds[slab := block // size] -= 1
            if not self._holds[slab]:
                self._unpin(slab)
        if len(self._holds) < num_pinned:
            self._empty = [block for block in self._empty if block // size in self._holds]

    def _unpin(self, slab: int) -> None:
        del self._holds[slab]
        cached = self._cached_in(slab)
        for block in cached:
            self._evictable.pop(block, None)
        if not self._spared.isdisjoint(cached):
            self._spared.difference_update(cached)
            self._spared_slabs.add(slab)
            return
        self._idle[slab] = None
        if cached:
            self._cached_slabs.add(slab)
        else:
            self._idle.move_to_end(slab, last=False)

    def _blocks(self, slab: int) -> range:
        return range(slab * self.blocks_per_slab, (slab + 1) * self.blocks_per_slab)

    def _cached_in(self, slab: int) -> list[int]:
        """The cached blocks of a slab, the least recently used first."""
        cached = filter(self._keys.__contains__, self._blocks(slab))
        return sorted(cached, key=self._last_used.__getitem__)


def make_memory(num_slabs: int, blocks_per_slab: Sequence[int]) -> Memory:
    is_single = tuple(blocks_per_slab) == (1,)
    return Memory(num_slabs) if is_single else SlabMemory(num_slabs, blocks_per_slab)
