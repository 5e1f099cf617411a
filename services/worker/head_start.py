"""A prompt that a source begins on the gateway's word, while the fetch for it is on its way."""

import time
from collections import deque

from baton.engine.lanes import Blocks, Lanes
from baton.engine.sequence import Sequence
from baton.proto.control import Output

# A fetch that takes longer waits for memory, and must not keep any from others here. It will find
# the prompt in the prefix cache.
CLAIM_SECONDS = 1.0
_MISSES_KEPT = 64


class HeadStart:
    """Keeps all that would have been sent, until the fetch says where to."""

    def __init__(self, lanes: Lanes, seq: Sequence) -> None:
        self.seq, self._lanes = seq, lanes
        self.blocks, self.end = Blocks(), 0
        self.outputs: list[Output] = []
        self._deadline = time.monotonic() + CLAIM_SECONDS

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def keep(self, blocks: Blocks, end: int) -> None:
        if end > self.end:
            self.release()
            self.blocks, self.end = self._lanes.share(blocks, end), end
            self._deadline = time.monotonic() + CLAIM_SECONDS

    def release(self) -> None:
        self.blocks = self._lanes.keep(self.blocks, 0)


class Misses:
    """Recent head starts that never met their fetch, by id."""

    def __init__(self) -> None:
        self.overtaken: deque[int] = deque(maxlen=_MISSES_KEPT)  # the fetch came first
        self._expired: deque[tuple[int, int | None]] = deque(maxlen=_MISSES_KEPT)

    def note_expired(self, job: int, start: HeadStart) -> None:
        self._expired.append((job, start.seq.cached_tokens))

    def cached_tokens(self, job: int | None) -> int | None:
        """A late fetch finds the whole prompt cached, but the rest was computed for it."""
        return next((tokens for expired, tokens in self._expired if expired == job), None)
