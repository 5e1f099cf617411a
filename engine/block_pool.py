"""Who holds which block of KV, and which free blocks still hold a prefix. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

from baton.engine.host_index import HostIndex, Key
from baton.proto.directory import Tier
from baton.proto.hashing import HASH_TOKENS
from baton.proto.steps import Moves


class BlockPool:
    """Blocks are numbered from 1, because the kernels keep block 0 for padding.

    A block's key is a tag for its lane, then the chain hashes of its tokens. Only full blocks have
    keys, and the target's KV in a block with a key is never written again. A proposer may write its
    own part anew, with the same values up to rounding.

    A long prompt's first token waits for these methods, so they work in bulk.
    """

    def __init__(
        self, size: int, block_size: int, caching: bool = True, host_size: int = 0
    ) -> None:
        self.size, self.block_size, self._caching = size, block_size, caching
        self.epoch = 0  # the number of resets; KV from an earlier epoch is never offered again
        self.drafted: set[int] = set()  # full blocks whose part for a draft is filled too
        self._holders = [0] * (size + 1)
        self._empty = list(range(size, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._keys: dict[int, Key] = {}
        self._cached: dict[Key, int] = {}
        self._changes: list[tuple[Iterable[Key], Tier | None]] = []
        self._host = HostIndex(host_size)
        self._moves: list[tuple[bool, int, int]] = []

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def is_shared(self, block: int) -> bool:
        """Whether writing to it could change what someone else reads."""
        return self._holders[block] > 1 or block in self._keys

    def allocate(self, count: int) -> list[int]:
        """The caller has checked `free`."""
        kept = max(len(self._empty) - count, 0)
        blocks, self._empty[kept:] = self._empty[kept:][::-1], []
        if len(blocks) < count:
            blocks += self._evict(count - len(blocks))
        for block in blocks:
            self._holders[block] = 1
        self.drafted.difference_update(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._evictable.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def keys(
        self, hashes: Sequence[bytes], first: int, end: int, tag: bytes = b""
    ) -> Iterator[Key]:
        """Of a sequence's blocks. Only those with no tag are reported in `take_changes`."""
        width = self.block_size // HASH_TOKENS
        return zip(repeat(tag), *[iter(hashes[first * width : end * width])] * width, strict=False)

    def block_of(self, key: Key) -> int:
        """0 if it is not on the device."""
        return self._cached.get(key, 0)

    def has(self, key: Key) -> bool:
        return key in self._cached or key in self._host

    def take(self, keys: list[Key]) -> list[int]:
        """Holds the blocks with these keys, and brings back those that are in host memory."""
        self.hold(filter(None, map(self._cached.get, keys)))
        # They are taken out first, or the evictions that make room for them might push them out.
        places = {key: self._host.take(key) for key in keys if key not in self._cached}
        blocks = self.allocate(len(places))
        for place, block in zip(places.values(), blocks, strict=True):
            self._moves.append((False, place, block))
            self._host.vacate(place)
        self.publish(blocks, places)
        return [self._cached[key] for key in keys]

    def publish(self, blocks: Sequence[int], keys: Iterable[Key]) -> None:
        """Offers full blocks for reuse."""
        if self._caching:
            new = {b: key for b, key in zip(blocks, keys, strict=True) if key not in self._cached}
            self._keys.update(new)
            self._cached.update(zip(new.values(), new, strict=True))
            self._note(new.values(), "device")
            self._host.discard(new.values())

    def reset(self) -> None:
        """Empties the prefix cache. Blocks in use stay with their holders, but lose their keys."""
        self._empty += self._evictable
        self._evictable.clear()
        self._note([*self._cached, *self._host.clear()], None)
        self._keys.clear()
        self._cached.clear()
        self.epoch += 1

    def take_moves(self) -> Moves | None:
        """What must be copied before the blocks allocated since the last call are used."""
        moves, self._moves = self._moves, []
        return Moves(moves) if moves else None

    def take_changes(self) -> dict[bytes, Tier | None]:
        """Where the hashes that have come, moved or gone since the last call are now."""
        changes: dict[bytes, Tier | None] = {}
        for keys, tier in self._changes:
            changes |= dict.fromkeys(chain.from_iterable(k[1:] for k in keys if not k[0]), tier)
        self._changes = []
        return changes

    def _note(self, keys: Iterable[Key], tier: Tier | None) -> None:
        self._changes.append((keys, tier))

    def _evict(self, count: int) -> list[int]:
        blocks = list(islice(self._evictable, count))
        keys = list(map(self._keys.pop, blocks))
        for block, key in zip(blocks, keys, strict=True):
            del self._evictable[block], self._cached[key]
        self._note(keys, None)
        for block, key in zip(blocks, keys, strict=True) if self._host.size else ():
            place, dropped = self._host.add(key)
            self._note([dropped] if dropped else (), None)
            if place:
                self._note([key], "host")
                self._moves.append((True, block, place))
        return blocks
