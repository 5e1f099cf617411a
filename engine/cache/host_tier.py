"""Keeps evicted blocks in host memory, and notes the copies that the ranks must make for that."""

from collections.abc import Sequence
from functools import partial

from baton.engine.cache.block_pool import Key
from baton.engine.cache.group import CacheGroup
from baton.engine.cache.memory import Memory
from baton.proto.steps import Move, Moves


class HostTier:
    def __init__(self, memory: Memory, groups: Sequence[CacheGroup]) -> None:
        self._memory = memory
        self._moves: list[Move] = []
        for group in groups:
            group.pool.on_evict = partial(self._keep, group)
            group.host_pool.on_evict = partial(self._forget, group)

    def restore(
        self, group: CacheGroup, keys: list[Key], places: list[int], blocks: list[int]
    ) -> None:
        """Moves `keys` from held `places` in host memory to newly allocated `blocks`."""
        pairs = zip(places, blocks, strict=True)
        self._moves += [Move(False, group.index, place, block) for place, block in pairs]
        group.store(blocks, iter(keys))
        group.host_pool.release(places)

    def take_moves(self) -> Moves | None:
        """What must be copied before the blocks allocated since the last call are used."""
        moves, self._moves = self._moves, []
        return Moves(moves) if moves else None

    def _keep(self, group: CacheGroup, blocks: list[int], keys: list[Key]) -> None:
        """Moves evicted blocks to the host. If room is short, the first (oldest) are dropped."""
        dropped = max(len(keys) - self._memory.num_available(group.index), 0)
        group.note_moved(keys[:dropped], None)
        if kept := keys[dropped:]:
            counts = [len(kept) * (pool is group.host_pool) for pool in self._memory.pools]
            places = self._memory.allocate(counts)[group.index]
            group.note_moved(group.host_pool.publish(places, kept), "host")
            group.host_pool.release(places[::-1])
            pairs = zip(blocks[dropped:], places, strict=True)
            self._moves += [Move(True, group.index, block, place) for block, place in pairs]

    def _forget(self, group: CacheGroup, places: list[int], keys: list[Key]) -> None:
        group.note_moved(keys, None)
