"""What a worker says about itself, and when a draining one is done."""

import logging
import time

from baton.proto.control import Load, Role, State, Status

LEAST_STALL_SECONDS = 30.0
STALL_STEPS = 10
# Gateways hear of a drain with their next ping. Whatever they sent before that is still served.
_QUIET_SECONDS = 1.0

_log = logging.getLogger(__name__)


class Health:
    """The engine's thread writes it, and the network's reads `status`."""

    def __init__(
        self,
        name: str,
        role: Role,
        card: str | None,
        step_tokens: int,
        drain_timeout: float,
        rows: int | None = None,
    ) -> None:
        self._name, self._role, self._card = name, role, card
        self._step_tokens, self._drain_timeout = step_tokens, drain_timeout
        self._drain_deadline: float | None = None
        self._load, self._rows, self._queue = Load(), rows, 0
        self.adapters: list[str] | None = None
        self.updated = self._last_busy = time.monotonic()

    def status(self) -> Status:
        longest_step = self._step_tokens / rate if (rate := self._load.prefill_rate) else 0
        state: State = "ready" if self._drain_deadline is None else "draining"
        if time.monotonic() - self.updated > max(STALL_STEPS * longest_step, LEAST_STALL_SECONDS):
            state = "stalled"
        return Status(
            self._name,
            state,
            self._load,
            role=self._role,
            card=self._card,
            rows=self._rows,
            queue=self._queue,
            adapters=self.adapters,
        )

    def update(self, load: Load, busy: bool, queue: int = 0) -> None:
        self._load, self._queue, self.updated = load, queue, time.monotonic()
        if busy:
            self._last_busy = self.updated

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
