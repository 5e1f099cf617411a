"""A worker's network thread: its control socket, its links to other workers, and Redis."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Collection

import uvloop
from msgspec.structs import replace

from baton.proto.control import Ended, Generate, Lend, Report, Status, Wanted
from baton.proto.directory import Tier, WorkerInfo
from baton.proto.secret import GuardedSocket
from baton.proto.weights import WeightsStatus
from baton.services.common.link import Listener, WorkerLink
from baton.services.common.logs import dropped_lines
from baton.services.common.settings import ClusterSettings
from baton.services.directory import Publisher
from baton.services.worker.control import ControlServer, EngineMessage
from baton.services.worker.health import Health

_SWEEP_SECONDS = 1.0
_START_SECONDS, _LEAVE_SECONDS = 60.0, 2.0

_log = logging.getLogger(__name__)


class Network:
    """A worker's network thread. The engine thread calls the public methods, which return at once.

    `on_reply` gets other workers' replies to `fetch`, in the network thread.
    """

    def __init__(
        self, socket: GuardedSocket, info: WorkerInfo, cluster: ClusterSettings, on_reply: Listener
    ) -> None:
        self._on_reply = on_reply
        self._socket, self._cluster = socket, cluster
        self._links: dict[str, WorkerLink] = {}
        self._publisher = Publisher(cluster.redis_url, info, cluster.namespace)
        self._loop = uvloop.new_event_loop()
        self._started, self._stopping = threading.Event(), asyncio.Event()

    def start(self, submit: Callable[[EngineMessage], None], health: Health) -> None:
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

    def announce(self, own: WeightsStatus) -> None:
        """Tells the clients and the directory that this part of the status has changed."""
        self._control.announce()
        changes = {"weights": own.weights, "fingerprint": own.fingerprint, "tower": own.tower}
        self._loop.call_soon_threadsafe(lambda: self._publisher.relist(**changes))

    def ask(self, clients: Collection[bytes], wanted: Wanted) -> None:
        self._control.ask(clients, wanted)

    def publish(self, changes: dict[bytes, Tier | None]) -> None:
        """Lists stored blocks in the index, and removes those whose tier is None."""
        self._loop.call_soon_threadsafe(lambda: self._publisher.record(changes))

    def publish_disk(self, changes: dict[bytes, bool]) -> None:
        """Like `publish`, for the disk tier. Any thread may call it, also before `start`."""
        self._loop.call_soon_threadsafe(self._publisher.record_disk, changes)

    def fetch(self, address: str, request: Generate | Lend) -> None:
        """Sends a job to the worker at `address`."""
        self._loop.call_soon_threadsafe(self._fetch, address, request)

    def cancel_fetch(self, address: str, job: int) -> None:
        self._loop.call_soon_threadsafe(self._cancel_fetch, address, job)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        except Exception:  # an unreachable worker must exit, so that it can be restarted
            _log.exception("the network thread has failed")
            os._exit(1)

    async def _serve(self) -> None:
        self._control = ControlServer(self._socket, self._submit, self._full_status)
        self._started.set()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in (self._control.serve(), self._sweep())]
            async with self._publisher:
                await self._stopping.wait()
            for task in tasks:
                task.cancel()

    def _full_status(self) -> Status:
        """The engine thread's status, with this thread's counters added."""
        status = self._status()
        dropped = status.load.dropped_frames + self._control.dropped_frames
        state = "stopping" if self._stopping.is_set() else status.state
        load = replace(status.load, dropped_frames=dropped, dropped_log_lines=dropped_lines())
        return replace(status, state=state, load=load)

    def _fetch(self, address: str, request: Generate | Lend) -> None:
        try:
            if address not in self._links:
                self._links[address] = WorkerLink(
                    address, self._cluster.peer_timeout, self._cluster.secret()
                )
        except ValueError as error:
            self._on_reply(Ended(request.job, "lost", str(error)))
        else:
            self._links[address].submit(request, self._on_reply)

    def _cancel_fetch(self, address: str, job: int) -> None:
        if link := self._links.get(address):
            link.cancel(job)

    async def _sweep(self) -> None:
        """Once a second: shows that the process runs, and closes links to silent workers."""
        while True:
            self._beat()
            await asyncio.sleep(_SWEEP_SECONDS)
            for address in [address for address, link in self._links.items() if link.silent]:
                self._links.pop(address).close()
