"""Marks on the cached blocks of conversations that are expected back. Eviction spares them.

A mark has an owner and a deadline. When marks exceed their share, or stand in the way of an
allocation, the owner with the most gives up those that would end first. A block that loses its last
mark joins the others as the most recently used.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from baton.engine.cache.block_pool import Key
from baton.engine.cache.memory import Memory

# Of the memory: the most that one owner may mark, and the most that all may.
OWNER_SHARE, TOTAL_SHARE = 0.5, 0.75
_STEPS = 128  # marks go in steps of at most this part of the memory

_Block = tuple[int, Key]  # with its cache group


class _Owner:
    """One owner's marks, one for each block."""

    def __init__(self) -> None:
        self.size = 0  # the memory that they cover, in the unit of `Marks._weights`
        # By lifetime, the deadline of each block. So every queue is in the order of its deadlines.
        self._queues: dict[float, OrderedDict[_Block, float]] = {}

    @property
    def first_deadline(self) -> float:
        return min(map(_first_deadline, self._queues.values()), default=math.inf)

    def add(self, blocks: Iterable[_Block], seconds: float, now: float) -> list[_Block]:
        """Marks the blocks, but shortens no mark. Returns those that had none."""
        own, deadline, new = self._queues.setdefault(seconds, OrderedDict()), now + seconds, []
        for block in blocks:
            for queue in self._queues.values():
                if block in queue:
                    if queue[block] <= deadline:
                        del queue[block]
                        own[block] = deadline
                    break
            else:
                own[block] = deadline
                new.append(block)
        return new

    def pop(self, most: int, due: float) -> list[_Block]:
        """Removes up to `most` marks that end by `due`, in order."""
        popped: list[_Block] = []
        while len(popped) < most:
            queue = min(self._queues.values(), key=_first_deadline)
            if not queue or (deadline := _first_deadline(queue)) > due:
                break
            while len(popped) < most and _first_deadline(queue) == deadline:
                popped.append(queue.popitem(last=False)[0])
        return popped


class Marks:
    """The marks on one tier of memory. `clock` may be replaced, to replay a trace."""

    def __init__(self, memory: Memory, num_slabs: int, blocks_per_slab: Sequence[int]) -> None:
        self.clock: Callable[[], float] = time.monotonic
        self._memory, slab = memory, math.lcm(*blocks_per_slab)
        self._weights = [slab // count for count in blocks_per_slab]  # a block's size, by group
        self._capacity = num_slabs * slab
        self._owners: dict[str, _Owner] = {}
        self._next_deadline = math.inf  # no mark ends earlier
        memory.make_way = self._make_way

    def add(self, name: str, keys: Sequence[Sequence[Key]], seconds: float) -> None:
        """Marks the blocks of a prefix, given by group and in order, for the owner `name`."""
        self._expire(now := self.clock())
        owner, pools = self._owners.setdefault(name, _Owner()), self._memory.pools
        # Backwards, so that a prefix loses its marks from its end.
        blocks = [(group, key) for group, each in enumerate(keys) for key in each][::-1]
        new = owner.add(blocks, seconds, now)
        for group, pool in enumerate(pools):
            pool.mark(added := [key for each, key in new if each == group])
            owner.size += len(added) * self._weights[group]
        self._next_deadline = min(self._next_deadline, now + seconds)
        while (excess := owner.size - OWNER_SHARE * self._capacity) > 0:
            self._drop(name, math.ceil(excess / max(self._weights)))
        while (excess := self._size - TOTAL_SHARE * self._capacity) > 0:
            self._drop_some(math.ceil(excess / max(self._weights)))

    def clear(self) -> None:
        self._expire(math.inf)

    @property
    def _size(self) -> int:
        pairs = zip(self._memory.pools, self._weights, strict=True)
        return sum(pool.num_marked * weight for pool, weight in pairs)

    def _make_way(self, counts: Sequence[int]) -> None:
        if self._owners:
            self._expire(self.clock())
        while self._owners and not self._memory.fits_beside_marks(counts):
            self._drop_some(sum(counts))

    def _drop_some(self, wanted: int) -> None:
        """Takes marks from the owner with the most, but so few that owners end up about equal."""
        name = max(self._owners, key=lambda name: self._owners[name].size)
        self._drop(name, max(min(wanted, self._capacity // max(self._weights) // _STEPS), 1))

    def _expire(self, now: float) -> None:
        if now >= self._next_deadline:
            for name, owner in list(self._owners.items()):
                self._drop(name, owner.size, now)
            deadlines = (owner.first_deadline for owner in self._owners.values())
            self._next_deadline = min(deadlines, default=math.inf)

    def _drop(self, name: str, most: int, due: float = math.inf) -> None:
        owner = self._owners[name]
        blocks = owner.pop(most, due)[::-1]
        for group, pool in enumerate(self._memory.pools if blocks else ()):
            pool.unmark(dropped := [key for each, key in blocks if each == group])
            owner.size -= len(dropped) * self._weights[group]
        if not owner.size:
            del self._owners[name]


def _first_deadline(queue: OrderedDict[_Block, float]) -> float:
    return next(iter(queue.values()), math.inf)
