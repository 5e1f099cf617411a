"""The blocks of one cache group in one tier of memory: who holds each, and which are cached."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

Key = tuple[bytes, ...]  # of a full block: the chain hashes of its tokens


class BlockPool:
    """Allocates and caches blocks. They are numbered from 1: kernels keep block 0 for padding.

    A block that nobody holds is empty, or evictable if it has a key. The target model never writes
    a block with a key again. A draft may rewrite its own part, with equal values up to rounding.
    A block whose key is marked counts as free, but is evicted only after `Marks` has let it go.

    A long prompt's first token waits for these methods, so they work in bulk.
    """

    def __init__(self, size: int) -> None:
        self.on_evict: Callable[[list[int], list[Key]], None] = lambda blocks, keys: None
        self._holders = [0] * (size + 1)
        self._empty = list(range(size, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._marks: Counter[Key] = Counter()  # also of keys that are in another tier, or gone
        self._spared: set[int] = set()  # the blocks that only a mark keeps from being evictable
        self._keys: dict[int, Key] = {}
        self._cached: dict[Key, int] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._cached

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable) + len(self._spared)

    @property
    def num_free_unmarked(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_marked(self) -> int:
        return len(self._marks)

    @property
    def num_held(self) -> int:
        return len(self._holders) - 1 - self.num_free

    def num_holders(self, block: int) -> int:
        return self._holders[block]

    def is_shared(self, block: int) -> bool:
        """True if writing to `block` could change what someone else reads."""
        return self._holders[block] > 1 or block in self._keys

    def block_of(self, key: Key) -> int:
        """The block that is cached under `key`, or 0."""
        return self._cached.get(key, 0)

    def allocate(self, count: int) -> list[int]:
        """Holds `count` blocks, empty ones first. The caller has checked `num_free_unmarked`."""
        kept = max(len(self._empty) - count, 0)
        blocks, self._empty[kept:] = self._empty[kept:][::-1], []
        if len(blocks) < count:
            evicted = list(islice(self._evictable, count - len(blocks)))
            for block in evicted:
                del self._evictable[block]
            self._evict(evicted)
            blocks += evicted
        for block in blocks:
            self._holders[block] = 1
        return blocks

    def hold(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._evictable.pop(block, None)
        if self._spared:
            self._spared.difference_update(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block not in self._keys:
                self._empty.append(block)
            elif self._marks and self._keys[block] in self._marks:
                self._spared.add(block)
            else:
                self._evictable[block] = None

    def touch(self, keys: Iterable[Key]) -> None:
        """Treats those of a prefix's keys that are cached here as just used."""
        self.hold(blocks := list(filter(None, map(self._cached.get, keys))))
        self.release(blocks)

    def mark(self, keys: Sequence[Key]) -> None:
        self._marks.update(keys)
        self.touch(keys)

    def unmark(self, keys: Sequence[Key]) -> None:
        for key in keys:
            if (count := self._marks.pop(key)) > 1:
                self._marks[key] = count - 1
        self.touch(keys)

    def publish(self, blocks: Sequence[int], keys: Iterable[Key]) -> list[Key]:
        """Caches held blocks under their keys. Returns the keys that were not cached before."""
        new = {b: key for b, key in zip(blocks, keys, strict=True) if key not in self._cached}
        self._keys.update(new)
        self._cached.update(zip(new.values(), new, strict=True))
        return list(new.values())

    def discard(self, keys: Iterable[Key]) -> list[Key]:
        """Removes keys from the cache, and returns those that were in it. Holders keep theirs."""
        found = list(filter(self._cached.__contains__, keys))
        blocks = [self._cached[key] for key in found]
        self.hold(blocks)
        for block in blocks:
            del self._cached[self._keys.pop(block)]
        self.release(blocks)
        return found

    def clear(self) -> list[Key]:
        """Discards all keys, and returns them."""
        return self.discard(list(self._cached))

    def _evict(self, blocks: list[int]) -> None:
        keys = list(map(self._keys.pop, blocks))
        for key in keys:
            del self._cached[key]
        self.on_evict(blocks, keys)
