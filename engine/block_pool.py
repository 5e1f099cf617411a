"""Who holds which block of KV, and which free blocks still hold a prefix. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain, takewhile

from baton.engine.host_index import HostIndex, Key
from baton.proto.directory import Tier
from baton.proto.hashing import HASH_TOKENS
from baton.proto.steps import Moves


class BlockPool:
    """Blocks are numbered from 1, because the kernels keep block 0 for padding.

    A block's key is the chain hashes of its tokens. Only full blocks have keys, and the target's KV
    in a block with a key is never written again. A proposer may write its own part anew, with the
    same values up to rounding.
    """

    def __init__(
        self, size: int, block_size: int, caching: bool = True, host_size: int = 0
    ) -> None:
        self.size, self.block_size, self._caching = size, block_size, caching
        self._holders = [0] * (size + 1)
        self._empty = list(range(size, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._keys: dict[int, Key] = {}
        self._cached: dict[Key, int] = {}
        self._changes: dict[bytes, Tier | None] = {}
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
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._holders[block] = 1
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

    def knows_start(self, hashes: Sequence[bytes]) -> bool:
        return (key := self._key(hashes, 0)) in self._cached or key in self._host

    def find(self, hashes: Sequence[bytes], most: int) -> list[int]:
        """The blocks of the longest cached prefix. They are not held yet."""
        blocks: list[int] = []
        while len(blocks) < most and (block := self._cached.get(self._key(hashes, len(blocks)))):
            blocks.append(block)
        return blocks

    def restore(self, hashes: Sequence[bytes], first: int, most: int) -> list[int]:
        """Allocates and fills blocks from number `first` on, as far as host memory has them."""
        keys = takewhile(
            self._host.__contains__, (self._key(hashes, at) for at in range(first, most))
        )
        # They are taken out first, or the evictions that make room for them might push them out.
        places = [self._host.take(key) for key in keys]
        blocks = self.allocate(len(places))
        for place, block in zip(places, blocks, strict=True):
            self._moves.append((False, place, block))
            self._host.vacate(place)
        self.publish(blocks, hashes, first)
        return blocks

    def publish(self, blocks: Sequence[int], hashes: Sequence[bytes], first: int) -> None:
        """Offer full blocks, from number `first` on of the sequence with `hashes`, for reuse."""
        if not self._caching:
            return
        # In bulk, because a long prompt's first token waits for this.
        width = self.block_size // HASH_TOKENS
        keys = zip(*[iter(hashes[first * width :])] * width, strict=False)
        new = {b: key for b, key in zip(blocks, keys, strict=False) if key not in self._cached}
        self._keys.update(new)
        self._cached.update(zip(new.values(), new, strict=True))
        self._changes.update(dict.fromkeys(chain.from_iterable(new.values()), "device"))
        self._host.discard(new.values())

    def forget_unheld(self) -> None:
        """Empties the prefix cache, but for the blocks that are in use."""
        keys = [self._keys.pop(block) for block in self._evictable]
        for key in keys:
            del self._cached[key]
        self._empty += self._evictable
        self._evictable.clear()
        self._changes |= dict.fromkeys(chain.from_iterable(keys + self._host.clear()))

    def take_moves(self) -> Moves | None:
        """What must be copied before the blocks allocated since the last call are used."""
        moves, self._moves = self._moves, []
        return Moves(moves) if moves else None

    def take_changes(self) -> dict[bytes, Tier | None]:
        """Where the hashes that have come, moved or gone since the last call are now."""
        changes, self._changes = self._changes, {}
        return changes

    def _key(self, hashes: Sequence[bytes], index: int) -> Key:
        width = self.block_size // HASH_TOKENS
        return tuple(hashes[index * width : (index + 1) * width])

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key = self._keys.pop(block)
        del self._cached[key]
        place, dropped = self._host.add(key)
        self._changes |= dict.fromkeys(dropped or (), None)
        self._changes |= dict.fromkeys(key, "host" if place else None)
        if place:
            self._moves.append((True, block, place))
        return block
