"""Who holds which block of KV, and which free blocks still hold a prefix. No tensors."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from baton.proto.hashing import HASH_TOKENS


class BlockPool:
    """Blocks are numbered from 1, because the kernels keep block 0 for padding.

    A block's key is the chain hashes of its tokens. Only full blocks have keys, and a block with a
    key is never written again.
    """

    def __init__(self, size: int, block_size: int, caching: bool = True) -> None:
        self.size, self.block_size, self._caching = size, block_size, caching
        self._holders = [0] * (size + 1)
        self._empty = list(range(size, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._keys: dict[int, tuple[bytes, ...]] = {}
        self._cached: dict[tuple[bytes, ...], int] = {}
        self._changes: dict[bytes, bool] = {}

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

    def find(self, hashes: Sequence[bytes], most: int) -> list[int]:
        """The blocks of the longest cached prefix. They are not held yet."""
        blocks: list[int] = []
        while len(blocks) < most and (block := self._cached.get(self._key(hashes, len(blocks)))):
            blocks.append(block)
        return blocks

    def publish(self, block: int, hashes: Sequence[bytes], index: int) -> None:
        """Offer a full block, number `index` of the sequence with `hashes`, for reuse."""
        key = self._key(hashes, index)
        if self._caching and key not in self._cached:
            self._cached[key], self._keys[block] = block, key
            self._changes |= dict.fromkeys(key, True)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes stored (True) and evicted (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _key(self, hashes: Sequence[bytes], index: int) -> tuple[bytes, ...]:
        width = self.block_size // HASH_TOKENS
        return tuple(hashes[index * width : (index + 1) * width])

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key = self._keys.pop(block)
        del self._cached[key]
        self._changes |= dict.fromkeys(key, False)
        return block
