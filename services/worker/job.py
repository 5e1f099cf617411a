"""What a worker keeps about one job of one client."""

import time
from dataclasses import dataclass

from baton.engine.cache.block_table import BlockTable
from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Ended
from baton.services.worker.head_start import HeadStart
from baton.services.worker.transfer.pull import Pull
from baton.services.worker.transfer.push import Push


@dataclass
class Job:
    id: int
    open: set[int]  # the choices that have not ended
    pull: Pull | None = None
    push: Push | None = None
    ending: Ended | None = None  # said when its KV is no longer being sent
    goes_on: bool = False  # at its destination, beyond the end of this worker's context
    head_start: HeadStart | None = None  # until it has a push
    seq: Sequence | None = None  # its first, while `queue_deadline` applies
    queue_deadline: float | None = None  # until its first output

    @property
    def queue_seconds_left(self) -> float | None:
        if self.queue_deadline is None:
            return None
        return max(self.queue_deadline - time.monotonic(), 0)

    def send(self, table: BlockTable, end: int) -> None:
        if self.push:
            self.push.send(table, end)
        elif self.head_start:
            self.head_start.keep(table, end)
