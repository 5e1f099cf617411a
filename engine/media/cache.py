"""Which towers' outputs a worker has, by hash, and which running prompts need them. No tensors.

An item gets its blocks before its inputs are asked for, so the pool's size also bounds the inputs
that are on their way. A prompt takes its items in order and lets each go once it is past it, so
prompts never wait for each other in a circle, and one may hold more media than the pool does.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from baton.proto.media import MEDIA_BLOCK_ROWS, MediaItem, RunTower


@dataclass(eq=False)
class Entry:
    """The blocks of one item. They may be taken back while it has no users and no pins."""

    item: MediaItem
    blocks: list[int]
    is_ready: bool = False
    users: list["MediaUse"] = field(default_factory=list)
    pins: int = 0  # transfers that may still write its blocks


@dataclass(eq=False)
class MediaUse:
    """The items of one sequence, where to get their inputs, and those that it holds now."""

    job: int
    items: tuple[MediaItem, ...]
    suppliers: tuple[bytes, ...] = ()  # as in `Generate`
    has_encoders: bool = False
    inputs: Mapping[bytes, bytes] = field(default_factory=dict)  # those that are in this process
    held: dict[int, Entry] = field(default_factory=dict)  # by index in `items`

    def fork(self) -> "MediaUse":
        return MediaUse(self.job, self.items, self.suppliers, self.has_encoders, self.inputs)

    def computable(self, start: int, count: int) -> int:
        """How many of `count` tokens from `start` on come before an item that is not ready."""
        for index, item in enumerate(self.items):
            if item.end > start and not (index in self.held and self.held[index].is_ready):
                return min(max(item.start - start, 0), count)
        return count

    def release(self, before: float = math.inf) -> None:
        """Lets go of the items that only tokens before that position need."""
        for index in [index for index in self.held if self.items[index].end <= before]:
            self.held.pop(index).users.remove(self)


class MediaCache:
    """Keeps track of a tower's outputs by hash, and of the blocks that hold them.

    `run_tower` computes an item on all ranks, and raises ValueError if it cannot.
    """

    def __init__(self, num_blocks: int, run_tower: Callable[[RunTower], None]) -> None:
        self.capacity, self._run_tower = num_blocks * MEDIA_BLOCK_ROWS, run_tower
        self.tower_runs = 0
        self._free = list(range(num_blocks, 0, -1))  # as in a pool of KV, block 0 is nobody's
        self._entries: dict[bytes, Entry] = {}  # the least recently used first
        self._forgotten: list[Entry] = []  # they keep their blocks only for their pins
        self._wanted: list[Entry] = []
        self._provided: dict[Entry, bytes] = {}

    def reserve(self, use: MediaUse, start: int) -> bool:
        """Holds the items that tokens from `start` on need, in order. False if not all fit."""
        for index, item in enumerate(use.items):
            if item.end <= start or index in use.held:
                continue
            if (entry := self._entries.pop(item.hash, None) or self._allocate(item)) is None:
                return False
            self._entries[item.hash] = use.held[index] = entry
            if not (entry.is_ready or entry.users or entry in self._provided):
                if item.hash in use.inputs:
                    self.provide(entry, use.inputs[item.hash])
                else:
                    self._wanted.append(entry)
            entry.users.append(use)
        return True

    def take_wanted(self) -> list[Entry]:
        """The entries that have come to need their inputs, or their rows, since the last call."""
        wanted, self._wanted = self._wanted, []
        return wanted

    def provide(self, entry: Entry, inputs: bytes) -> None:
        self._provided[entry] = inputs

    @property
    def has_work(self) -> bool:
        return bool(self._provided)

    def run_next(self) -> dict[int, str]:
        """Runs the tower on the oldest inputs. If that fails, returns why, by the jobs it ends."""
        entry = next(iter(self._provided))
        inputs, item = self._provided.pop(entry), entry.item
        if entry.users and not entry.is_ready:
            try:
                self._run_tower(RunTower(item.modality, inputs, item.num_rows, entry.blocks))
            except ValueError as error:
                return {use.job: str(error) for use in entry.users}
            entry.is_ready, self.tower_runs = True, self.tower_runs + 1
        return {}

    def clear(self) -> None:
        """Forgets every output that has no user, even if pinned: the tower may have changed."""
        for entry in [entry for entry in self._entries.values() if not entry.users]:
            self._forget(entry)

    def _allocate(self, item: MediaItem) -> Entry | None:
        count = -(-item.num_rows // MEDIA_BLOCK_ROWS)
        for entry in [entry for entry in self._forgotten if not entry.pins]:
            self._forgotten.remove(entry)
            self._free += reversed(entry.blocks)
        if len(self._free) < count:
            idle = self._idle()
            if len(self._free) + sum(len(entry.blocks) for entry in idle) < count:
                return None
            while len(self._free) < count:
                self._forget(idle.pop(0))
        return Entry(item, [self._free.pop() for _ in range(count)])

    def _idle(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if not (entry.users or entry.pins)]

    def _forget(self, entry: Entry) -> None:
        del self._entries[entry.item.hash]
        self._provided.pop(entry, None)
        if entry.pins:
            self._forgotten.append(entry)
        else:
            self._free += reversed(entry.blocks)
