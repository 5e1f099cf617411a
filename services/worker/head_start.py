"""A prompt that a source begins on the gateway's word, while the fetch for it is on its way."""

import time

from baton.engine.lanes import Blocks, Lanes
from baton.engine.sequence import Sequence
from baton.proto.control import Output

# A fetch that takes longer waits for memory, and must not keep any from others here. It will find
# the prompt in the prefix cache.
CLAIM_SECONDS = 1.0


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
