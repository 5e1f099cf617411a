"""The thread with a worker's control socket, its links to other workers, and its Redis entry."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Callable

import uvloop
from msgspec.structs import replace

from baton.proto.control import Ended, Generate, Lend, Report, Status
from baton.proto.directory import Tier, WorkerInfo
from baton.proto.secret import GuardedSocket
from baton.services.common.link import Listener, WorkerLink
from baton.services.common.logs import dropped_lines
from baton.services.common.settings import ClusterSettings
from baton.services.directory import Publisher
from baton.services.worker.control import ControlServer, ToEngine
from baton.services.worker.health import Health

_SWEEP_SECONDS = 1.0
_START_SECONDS, _LEAVE_SECONDS = 60.0, 2.0
# Received blocks come when their first step needs the interpreter most, and the index can wait.
_PUBLISH_DELAY_SECONDS = 0.01

_log = logging.getLogger(__name__)


class Network:
    """Its public methods are for the engine's thread, and return at once."""

    def __init__(self, socket: GuardedSocket, info: WorkerInfo, cluster: ClusterSettings) -> None:
        self._socket, self._info, self._cluster = socket, info, cluster
        self._links: dict[str, WorkerLink] = {}
        self._changes: deque[dict[bytes, Tier | None]] = deque()
        self._loop = uvloop.new_event_loop()
        self._started, self._stopping = threading.Event(), asyncio.Event()

    def start(self, submit: Callable[[ToEngine], None], health: Health) -> None:
        self._submit, self._status, self._beat = submit, health.status, health.beat
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        if not self._started.wait(_START_SECONDS):
            raise TimeoutError("the network thread has not started")

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(_LEAVE_SECONDS)

    def report(self, report: Report) -> None:
        self._control.deliver(report)

    def publish(self, changes: dict[bytes, Tier | None]) -> None:
        self._changes.append(changes)
        self._loop.call_soon_threadsafe(
            self._loop.call_later, _PUBLISH_DELAY_SECONDS, self._record_oldest
        )

    def fetch(self, address: str, request: Generate | Lend, listener: Listener) -> None:
        """`listener` is called in the network's thread."""
        self._loop.call_soon_threadsafe(self._fetch, address, request, listener)

    def cancel_fetch(self, address: str, job: int) -> None:
        self._loop.call_soon_threadsafe(self._cancel_fetch, address, job)

    def shares_card_with(self, address: str) -> bool:
        status = link.status if (link := self._links.get(address)) else None
        return status is not None and status.card is not None and status.card == self._status().card

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        except Exception:  # a worker that nobody can reach only holds on to its memory
            _log.exception("the network thread has failed")
            os._exit(1)

    async def _serve(self) -> None:
        self._control = ControlServer(self._socket, self._submit, self._full_status)
        self._publisher = Publisher(self._cluster.redis_url, self._info, self._cluster.namespace)
        self._started.set()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in (self._control.serve(), self._sweep())]
            async with self._publisher:
                await self._stopping.wait()
            for task in tasks:
                task.cancel()

    def _full_status(self) -> Status:
        status = self._status()
        dropped = status.load.dropped_frames + self._control.dropped_frames
        state = "stopping" if self._stopping.is_set() else status.state
        load = replace(status.load, dropped_frames=dropped, dropped_log_lines=dropped_lines())
        return replace(status, state=state, load=load)

    def _record_oldest(self) -> None:
        self._publisher.record(self._changes.popleft())

    def _fetch(self, address: str, request: Generate | Lend, listener: Listener) -> None:
        try:
            if address not in self._links:
                self._links[address] = WorkerLink(
                    address, self._cluster.peer_timeout, self._cluster.secret()
                )
        except ValueError as error:
            listener(Ended(request.job, "lost", str(error)))
        else:
            self._links[address].submit(request, listener)

    def _cancel_fetch(self, address: str, job: int) -> None:
        if link := self._links.get(address):
            link.cancel(job)

    async def _sweep(self) -> None:
        while True:
            self._beat()
            await asyncio.sleep(_SWEEP_SECONDS)
            for address in [address for address, link in self._links.items() if link.silent]:
                self._links.pop(address).close()
