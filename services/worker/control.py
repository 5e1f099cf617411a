"""A worker's control socket. It tracks which client owns each job, and cancels abandoned jobs.

It runs on an event loop in the network thread, so that pings are answered during a long step.
"""

import asyncio
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import zmq
from msgspec.structs import replace

from baton.proto.codec import BadFrameError, Decoder, encode
from baton.proto.control import (
    AdminJob,
    Cancel,
    Drain,
    Encode,
    Generate,
    Lend,
    Mark,
    Ping,
    Provide,
    Recall,
    Report,
    SetRole,
    Status,
    ToWorker,
    Wanted,
)
from baton.proto.secret import GuardedSocket
from baton.proto.weights import WeightsJob
from baton.services.common.heartbeat import start_heartbeat
from baton.services.common.link import QUEUED_MESSAGES
from baton.services.common.loop_socket import LoopSocket

MAX_FRAME_BYTES = 64 * 2**20
CLIENT_TIMEOUT_SECONDS = 10

EngineMessage = (
    Generate
    | Lend
    | AdminJob
    | WeightsJob
    | Cancel
    | Recall
    | Drain
    | SetRole
    | Provide
    | Encode
    | Mark
)

_log = logging.getLogger(__name__)
_decoder: Decoder[ToWorker] = Decoder(ToWorker)


def control_socket(secret: str | None = None) -> GuardedSocket:
    """Makes the control socket. The caller binds it."""
    socket = GuardedSocket(secret)
    socket.router_handover = True  # a client that reconnects keeps its jobs
    socket.maxmsgsize, socket.hwm = MAX_FRAME_BYTES, QUEUED_MESSAGES
    return socket


@dataclass
class _Client:
    jobs: set[int] = field(default_factory=set)
    # Counted in ticks, so that a pause of this process is not blamed on the client.
    silent_seconds: int = 0


class ControlServer:
    """Passes clients' messages to `submit`, and the engine's reports back to the clients.

    Every job that it submits must get exactly one `Ended` through `deliver`.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        submit: Callable[[EngineMessage], None],
        status: Callable[[], Status],
    ) -> None:
        self._malformed = self._refused = 0
        self._submit, self._status = submit, status
        self._socket = LoopSocket(socket, self._receive)
        # Guards the two dicts, and keeps a job's `Ended` ahead of a status that calls it unknown.
        self._lock = threading.Lock()
        self._clients: dict[bytes, _Client] = defaultdict(_Client)
        self._owners: dict[int, bytes] = {}
        if isinstance(socket, GuardedSocket):
            socket.on_refusal = self._count_refusal

    @property
    def dropped_frames(self) -> int:
        return self._malformed + self._refused

    async def serve(self) -> None:
        """Cancels the jobs of clients that have fallen silent."""
        start_heartbeat(lambda: self._status().state != "stalled")
        while True:
            await asyncio.sleep(1)
            with self._lock:
                for name, client in list(self._clients.items()):
                    client.silent_seconds += 1
                    if client.silent_seconds > CLIENT_TIMEOUT_SECONDS:
                        self._cancel_jobs(client, set(client.jobs))
                        del self._clients[name]

    def deliver(self, report: Report) -> None:
        """Sends each client its part of `report`.

        The engine thread calls this itself, since another thread would first wait for the GIL.
        """
        reports: dict[bytes, Report] = defaultdict(Report)
        with self._lock:
            for output in report.outputs:
                if (owner := self._owners.get(output.job)) is not None:
                    reports[owner].outputs.append(output)
            for ended in report.ended:
                if (owner := self._owners.pop(ended.job, None)) is not None:
                    self._clients[owner].jobs.discard(ended.job)
                    reports[owner].ended.append(ended)
            for owner, own_report in reports.items():
                self._send(owner, own_report)

    def announce(self) -> None:
        """Sends every client the status now, ahead of later reports. Any thread may call it."""
        with self._lock:
            status = self._status()
            for client in self._clients:
                self._send(client, status)

    def ask(self, clients: Collection[bytes], wanted: Wanted) -> None:
        """Sends `wanted` to those of `clients` that are connected here. Any thread may call it."""
        for client in clients:
            self._send(client, wanted)

    def _count_refusal(self) -> None:
        self._refused += 1

    def _send(self, client: bytes, message: Report | Status | Wanted) -> None:
        # A full ROUTER socket drops messages. The client notices a lost output by the gap in
        # positions, and a lost `Ended` at its next ping.
        self._socket.send(client, encode(message))

    def _receive(self, message: list[bytes]) -> None:
        client, *frames = message
        try:
            if len(frames) != 1:
                raise BadFrameError(f"a message has {len(frames)} frames")
            decoded = _decoder.decode(frames[0])
            with self._lock:
                self._handle(client, decoded)
        except BadFrameError as error:
            self._malformed += 1
            _log.debug("dropped a frame on the control socket: %s", error)

    def _handle(self, name: bytes, message: ToWorker) -> None:
        client = self._clients[name]
        client.silent_seconds = 0
        if isinstance(message, Ping):
            self._cancel_jobs(client, client.jobs.difference(message.jobs))
            status = self._status()
            unknown = [job for job in message.jobs if job not in client.jobs]
            self._send(name, replace(status, unknown_jobs=unknown))
        elif isinstance(message, Generate | Lend | AdminJob | WeightsJob | Encode):
            if message.job in self._owners:
                raise BadFrameError("its job is running already")
            self._owners[message.job] = name
            client.jobs.add(message.job)
            self._submit(message)
        elif isinstance(message, Provide):
            if not message.is_last:  # asked here, so that no piece waits for a step
                self._send(name, Wanted(message.hash, message.offset + len(message.data)))
            self._submit(message)
        elif isinstance(message, Drain | SetRole):
            if message.worker == self._status().worker:
                self._submit(message)
        elif isinstance(message, Mark) or message.job in client.jobs:
            self._submit(message)

    def _cancel_jobs(self, client: _Client, jobs: set[int]) -> None:
        client.jobs -= jobs
        for job in jobs:
            self._submit(Cancel(job))
