"""A worker's record of one job from one client."""

import time
from dataclasses import dataclass

from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Ended
from baton.services.worker.disk.reader import DiskRead
from baton.services.worker.transfer.pull import Pull
from baton.services.worker.transfer.push import Push


@dataclass
class Job:
    id: int
    open_choices: set[int]  # those that have not ended
    pull: Pull | DiskRead | None = None
    push: Push | None = None
    ending: Ended | None = None  # set when the job ends, and reported once its KV has been sent
    # True for a hand-over whose answer may outgrow this worker's context, but not the receiver's.
    outgrows_context: bool = False
    names_weights: bool = False  # False if its client knows nothing of pauses
    # Both are set only while the job has a limit on its time in the queue: until its first output.
    queued_seq: Sequence | None = None
    queue_deadline: float | None = None

    @property
    def queue_seconds_left(self) -> float | None:
        if self.queue_deadline is None:
            return None
        return max(self.queue_deadline - time.monotonic(), 0)
