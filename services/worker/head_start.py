"""A prompt that a source begins on the gateway's word, while the fetch for it is on its way."""

import time
from collections import deque

from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.manager import CacheManager
from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Output

# A fetch that takes longer waits for memory, and must not keep any from others here. It will find
# the prompt in the prefix cache.
CLAIM_SECONDS = 1.0
_MISSES_KEPT = 64


class HeadStart:
    """Keeps all that would have been sent, until the fetch says where to."""

    def __init__(self, cache: CacheManager, seq: Sequence) -> None:
        self.seq, self._cache = seq, cache
        self.block_table, self.end = BlockTable(), 0
        self.outputs: list[Output] = []
        self._deadline = time.monotonic() + CLAIM_SECONDS

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def keep(self, table: BlockTable, end: int) -> None:
        if end > self.end:
            self.release()
            self.block_table, self.end = self._cache.share(table, end), end
            self._deadline = time.monotonic() + CLAIM_SECONDS

    def release(self) -> None:
        self.block_table = self._cache.truncate(self.block_table, 0)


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
