"""Graceful shutdown: the gateway fails /ready, and finishes the requests it has begun."""

import logging
import signal
import time
from types import FrameType

import uvicorn

from baton.services.common.heartbeat import start_heartbeat
from baton.services.gateway.errors import ApiError

# A load balancer takes a while to see /ready fail. What it sends meanwhile is still served.
GRACE_SECONDS = 5.0

_log = logging.getLogger(__name__)


class Drain:
    """Whether the gateway is draining, and since when."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._began: float | None = None

    @property
    def begun(self) -> bool:
        return self._began is not None

    @property
    def seconds(self) -> float:
        return 0 if self._began is None else time.monotonic() - self._began

    def begin(self) -> None:
        self._began = time.monotonic()

    async def admit(self) -> None:
        """A FastAPI dependency that refuses new requests once the grace period is over."""
        if self.begun and self.seconds > min(GRACE_SECONDS, self.timeout / 2):
            raise ApiError(503, "The gateway is shutting down.", code="shutting_down")


class DrainingServer(uvicorn.Server):
    """A uvicorn server that drains on SIGTERM. SIGINT or a second signal stops it at once."""

    def __init__(self, config: uvicorn.Config, drain: Drain, *, shares_port: bool) -> None:
        super().__init__(config)
        self._drain, self._shares_port = drain, shares_port
        self._announced = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and not self._drain.begun:
            self._drain.begin()
        else:
            super().handle_exit(sig, frame)

    async def main_loop(self) -> None:
        start_heartbeat()
        await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        if self._drain.begun:
            requests = len(self.server_state.tasks)
            if not self._announced:
                self._announced = True
                self._announce(requests)
            if not requests or self._drain.seconds > self._drain.timeout:
                return True
        return await super().on_tick(counter)

    def _announce(self, requests: int) -> None:
        _log.info("draining: %d requests have %g s to end", requests, self._drain.timeout)
        # Clients then come back on a new connection, which may reach another gateway.
        self.config.encoded_headers.append((b"connection", b"close"))
        self.server_state.default_headers.append((b"connection", b"close"))
        if self._shares_port:  # the port's other processes take the new connections
            for server in self.servers:
                server.close()
