"""A worker's status: whether it is ready, draining or stalled, and when a drain is over."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from baton.proto.control import AdapterUse, Load, Role, State, Status, WorkerRole
from baton.proto.weights import WeightsStatus

LEAST_STALL_SECONDS = 30.0
STALL_STEPS = 10
CPU_PRODUCTS_A_SECOND = 10**11  # of a weight and an activation, on a few cores
# Gateways learn of a drain from their next ping, so a draining worker stays until it has been idle
# for this long, and serves what they sent meanwhile.
_QUIET_SECONDS = 1.0
_PAUSED_SECONDS = 5.0  # a longer gap between two beats means that the whole process was paused
_LOADING_SECONDS = 3600

_log = logging.getLogger(__name__)


class Health:
    """A worker's status. The engine thread updates it, and other threads call `status`."""

    def __init__(
        self,
        name: str,
        role: WorkerRole,
        step_tokens: int,
        drain_timeout: float,
        rows: int | None = None,
        guessed_rate: float = 0,
    ) -> None:
        """`guessed_rate` stands in for the prompt tokens a second until they are measured."""
        self._guessed_rate = guessed_rate
        self._name, self._role = name, role
        self._step_tokens, self._drain_timeout = step_tokens, drain_timeout
        self._drain_deadline: float | None = None
        self._load, self._rows, self._queue = Load(), rows, 0
        self.adapters: list[str] | None = None
        self.adapter_use: AdapterUse | None = None
        self.weights: WeightsStatus | None = None
        self.updated = self._last_busy = self._woke = time.monotonic()
        self._last_beat, self._excused = math.inf, 0

    def status(self) -> Status:
        rate = self._load.prefill_rate or self._guessed_rate
        longest_step = self._step_tokens / rate if rate else 0
        state: State = "ready" if self._drain_deadline is None else "draining"
        now = time.monotonic()
        # A pause of the whole process is no stall. Just after one, `beat` may not have run yet.
        since = now if now - self._last_beat > _PAUSED_SECONDS else max(self.updated, self._woke)
        if now - since > max(STALL_STEPS * longest_step, LEAST_STALL_SECONDS, self._excused):
            state = "stalled"
        return Status(
            self._name,
            state,
            self._load,
            role=self._role,
            rows=self._rows,
            queue=self._queue,
            adapters=self.adapters,
            adapter_use=self.adapter_use,
            weights=self.weights,
        )

    def beat(self) -> None:
        """Records that the process is running. The network thread calls this every second."""
        now = time.monotonic()
        if now - self._last_beat > _PAUSED_SECONDS:
            self._woke = now
        self._last_beat = now

    def update(self, load: Load, busy: bool, queue: int = 0) -> None:
        self._load, self._queue, self.updated = load, queue, time.monotonic()
        if busy:
            self._last_busy = self.updated

    def note_progress(self) -> None:
        """Shows that the engine thread is not stalled, during work that outlasts any step."""
        self._woke = time.monotonic()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Wraps work on the weights, which may take far longer than a stall."""
        self._excused = _LOADING_SECONDS
        try:
            yield
        finally:
            self.note_progress()
            self._excused = 0

    def set_role(self, role: Role) -> None:
        if role != self._role:
            _log.info("this is now a %s worker", role)
        self._role = role

    def drain(self) -> None:
        if self._drain_deadline is None:
            _log.info("draining, for at most %g s", self._drain_timeout)
            self._last_busy = time.monotonic()
            self._drain_deadline = self._last_busy + self._drain_timeout

    @property
    def drained(self) -> bool:
        if self._drain_deadline is None:
            return False
        return self.updated > min(self._last_busy + _QUIET_SECONDS, self._drain_deadline)
