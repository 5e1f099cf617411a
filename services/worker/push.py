"""The holding side of a hand-over: each chunk is sent while the next one is computed."""

from collections import Counter
from typing import TYPE_CHECKING

from baton.engine.sequence import Sequence
from baton.kv_transfer.plan import plan_shares
from baton.proto.kv import Destination
from baton.proto.ranks import Send, Sent

if TYPE_CHECKING:
    from baton.services.worker.worker import Worker


class Push:
    def __init__(self, worker: "Worker", seq: Sequence, destination: Destination) -> None:
        """Raises ValueError if the KV would be of no use there."""
        if (destination.fingerprint, destination.layout) != (worker.fingerprint, worker.layout):
            raise ValueError("the two workers differ in weights or in the layout of their KV")
        plan_shares(worker.ranks.endpoints, destination.ranks)
        self._worker, self._seq, self._destination = worker, seq, destination
        self._sent = destination.start
        self._held: dict[int, list[int]] = {}  # the blocks of each unfinished Send, by its end
        self._answers: Counter[int] = Counter()

    @property
    def sending(self) -> bool:
        return bool(self._held)

    def send_launched(self) -> None:
        """Sends what the steps launched so far will have computed."""
        seq, pool, ranks = self._seq, self._worker.engine.pool, self._worker.ranks
        start, end = self._sent, seq.computed + seq.fed
        if end > start:
            blocks = self._held[end] = seq.blocks[start // pool.block_size : pool.blocks_for(end)]
            pool.hold(blocks)
            ranks.tell(Send(seq.job, start, end, blocks, self._destination, ranks.endpoints))
            self._sent = end

    def note_sent(self, sent: Sent) -> None:
        self._answers[sent.end] += 1
        if self._answers[sent.end] == self._worker.size:
            self._worker.engine.pool.release(self._held.pop(sent.end))
