"""A sequence's blocks, and which of them a sliding window lets go. No tensors.

Layers are dealt into lanes, so that those of one lane have the same window. A block holds one
lane's KV of some tokens, and a sequence has a list of blocks for each lane. Most models have a
single lane, with no window.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from baton.engine.block_pool import BlockPool
from baton.engine.host_index import Key


def lane_windows(windows: tuple[int, ...]) -> tuple[int, ...]:
    """The shortest pattern that the layers' windows repeat. Layer i is in lane i % its length."""
    periods = (p for p in range(1, len(windows) + 1) if windows[p:] == windows[:-p])
    return windows[: next(periods, 0)] or (0,)


@dataclass(slots=True)
class Blocks:
    """All lanes are equally long. A 0 stands for a block behind the lane's window."""

    lanes: list[list[int]] = field(default_factory=list)
    length: int = 0
    epoch: int = 0  # the pool's, when the first of them was taken
    published: int = 0  # blocks before this have been offered for reuse
    mapped: int = 0  # blocks before this are in the device's table
    slid: int = 0  # the number of tokens at which the windows stand
    received: int = 0  # the end of the transfer that brought them
    # By lane, after a transfer that left tokens out: the first block that it filled from the start.
    whole_from: dict[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.length > 0

    def held(self, first: int = 0) -> list[int]:
        return [block for lane in self.lanes for block in lane[first:] if block]


@dataclass(frozen=True)
class Prefix:
    length: int = 0  # in blocks
    keys: Sequence[list[Key]] = ()  # by lane: of its last blocks, as many as the window needs


class Lanes:
    """Whoever calls a method that allocates has checked that the pool has the blocks."""

    def __init__(self, pool: BlockPool, windows: tuple[int, ...] = (0,)) -> None:
        self.pool, self.windows, self.count = pool, windows, len(windows)
        self._size, self._slides = pool.block_size, any(windows)
        # The fleet's index hears of one lane, if possible of one that keeps the whole prefix.
        listed = windows.index(0) if 0 in windows else 0
        self._tags = [b"" if lane == listed else b"%d" % lane for lane in range(self.count)]

    def starts(self, known: int, end: int) -> list[int]:
        """By lane, the first token from `known` on that token `end - 1` attends to."""
        return [max(known, end - window) if window else known for window in self.windows]

    def leaves_out(self, known: int, end: int) -> bool:
        return max(self.starts(known, end)) > known

    def has_passed(self, blocks: Blocks, tokens: int) -> bool:
        """Whether the blocks may lack what is needed to go on from that many tokens."""
        return self.leaves_out(0, stands := max(blocks.slid, blocks.received)) and tokens < stands

    def whole_blocks(self, count: int) -> int:
        """In the unit that users know: a block of all layers."""
        return -(-count // self.count)

    def may_know(self, hashes: Sequence[bytes]) -> bool:
        """False if the hashes of its first block show that none of a prompt is cached."""
        return 0 not in self.windows or any(map(self.pool.has, self.pool.keys(hashes, 0, 1)))

    def find(self, hashes: Sequence[bytes], most: int, has: Callable[[Key], object]) -> Prefix:
        """The longest prefix that a sequence could go on from."""
        found: list[list[Key]] = []
        while (lane := len(found)) < self.count:
            first = self._firsts(most * self._size)[lane]
            found.append(
                list(takewhile(has, self.pool.keys(hashes, first, most, self._tags[lane])))
            )
            # Every longer prefix needs the block that is missing. A shorter one may need others.
            if (end := first + len(found[-1])) < most:
                most, found = end, [] if lane or first else found
        return Prefix(most, found)

    def cached(self, hashes: Sequence[bytes], most: int) -> Blocks:
        """Of the longest prefix that is on the device. They are not held."""
        prefix = self.find(hashes, most, self.pool.block_of)
        return self._placed(prefix, [self.pool.block_of(k) for keys in prefix.keys for k in keys])

    def take(self, prefix: Prefix) -> Blocks:
        return self._placed(prefix, self.pool.take([key for keys in prefix.keys for key in keys]))

    def lacking(self, length: int, tokens: int, window_only: bool = False) -> list[int]:
        """By lane, the blocks that come after the first `length` and hold some of `tokens`."""
        firsts = self._firsts(tokens) if window_only else [0] * self.count
        return [max(self.pool.blocks_for(tokens) - max(length, first), 0) for first in firsts]

    def grow(self, blocks: Blocks, tokens: int, window_only: bool = False) -> None:
        if (more := self.pool.blocks_for(tokens) - blocks.length) > 0:
            counts = self.lacking(blocks.length, tokens, window_only)
            blocks.lanes = blocks.lanes or [[] for _ in counts]
            for lane, count in zip(blocks.lanes, counts, strict=True):
                lane += [0] * (more - count) + self.pool.allocate(count)
            blocks.length += more

    def shared_at(self, blocks: Blocks, token: int) -> list[list[int]]:
        """The lanes in which writing that token could change what someone else reads."""
        if (index := token // self._size) >= blocks.length:
            return []
        return [lane for lane in blocks.lanes if self.pool.is_shared(lane[index])]

    def share(self, blocks: Blocks, tokens: int) -> Blocks:
        length = self.pool.blocks_for(tokens)
        lanes = [lane[:length] for lane in blocks.lanes]
        copy = replace(blocks, lanes=lanes, length=length, mapped=0)
        self.pool.hold(copy.held())
        return copy

    def keep(self, blocks: Blocks, tokens: int) -> Blocks:
        """Releases the blocks after those tokens, and returns what is left."""
        blocks.length = min(self.pool.blocks_for(tokens), blocks.length)
        self.pool.release(blocks.held(blocks.length))
        for lane in blocks.lanes:
            del lane[blocks.length :]
        return blocks if blocks else Blocks()

    def note_transfer(self, blocks: Blocks, known: int, end: int) -> None:
        starts, blocks.received = enumerate(self.starts(known, end)), end
        blocks.whole_from = {lane: self.pool.blocks_for(at) for lane, at in starts if at > known}

    def publish(self, blocks: Blocks, hashes: Sequence[bytes], end: int) -> None:
        if blocks.epoch != self.pool.epoch:  # later blocks were computed from the earlier ones
            return
        for index, (lane, tag) in enumerate(zip(blocks.lanes, self._tags, strict=True)):
            first = max(blocks.published, blocks.whole_from.get(index, 0))
            self.pool.publish(lane[first:end], self.pool.keys(hashes, first, end, tag))
        blocks.published = end

    def note_drafted(self, blocks: Blocks, start: int, end: int) -> None:
        """A draft has read those tokens, and all before them. It keeps its KV in the first lane."""
        if (first := start // self._size) < (last := end // self._size):
            self.pool.drafted.update(blocks.lanes[0][first:last])

    def drafted(self, blocks: Blocks) -> int:
        """How many tokens of these blocks a draft has read."""
        read = takewhile(self.pool.drafted.__contains__, blocks.lanes[0] if blocks else ())
        return len(list(read)) * self._size

    def slide(self, blocks: Blocks, tokens: int) -> None:
        """Lets go of what lies behind the windows. No step in flight feeds an earlier token."""
        if self._slides and tokens > blocks.slid:
            ranges = map(slice, self._firsts(blocks.slid), self._firsts(tokens))
            for lane, behind in zip(blocks.lanes, ranges, strict=True):
                self.pool.release([block for block in lane[behind] if block])
                lane[behind] = [0] * len(lane[behind])
            blocks.slid = tokens

    def _firsts(self, tokens: int) -> list[int]:
        return [start // self._size for start in self.starts(0, tokens)]

    def _placed(self, prefix: Prefix, found: list[int]) -> Blocks:
        lanes, end = [], 0
        for keys in prefix.keys:
            end += len(keys)
            lanes.append([0] * (prefix.length - len(keys)) + found[end - len(keys) : end])
        length = prefix.length
        return Blocks(lanes, length, self.pool.epoch, length, slid=length * self._size)
