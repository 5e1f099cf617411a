"""The client's end of a worker's control socket, for gateways and for other workers."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import cast

import zmq

from baton.proto.codec import BadFrameError, Decoder, encode
from baton.proto.control import (
    Cancel,
    Drain,
    Ended,
    FromWorker,
    Generate,
    Lend,
    Operate,
    Output,
    Ping,
    Recall,
    Report,
    SetRole,
    Status,
    ToWorker,
)
from baton.proto.secret import secure_client

PING_SECONDS = 0.25
QUEUED_MESSAGES = 100_000

Listener = Callable[[Output | Ended], None]

# As plain numbers, because arithmetic on enums is slow.
_NOW, _EVENTS, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)

_log = logging.getLogger(__name__)
_decoder: Decoder[FromWorker] = Decoder(FromWorker)


def new_job_id() -> int:
    return secrets.randbits(63)


class WorkerLink:
    """Sends jobs to one worker and watches that it lives. Use it on one event loop.

    Each job's listener gets its outputs and then exactly one `Ended`, unless the job is cancelled.
    A worker that is silent for `timeout` seconds, or says that it has stalled or is stopping, ends
    its jobs as "lost". The link keeps pinging, and is alive again if the worker recovers.
    """

    def __init__(self, address: str, timeout: float, secret: str | None = None) -> None:
        self.address = address
        self.status: Status | None = None
        self.on_status: Callable[[Status], None] = lambda _: None
        self._timeout = timeout
        # Counted in pings, not by the clock: a pause of this process must not condemn the worker.
        self._unanswered = 0
        self._listeners: dict[int, Listener] = {}
        # Not zmq.asyncio's, whose futures cost more than all else that a message needs.
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        self._socket.routing_id = secrets.token_hex(8).encode()  # survives a reconnection
        self._socket.linger, self._socket.ipv6 = 0, True
        self._socket.hwm = QUEUED_MESSAGES
        secure_client(self._socket, secret)
        try:
            self._socket.connect(address)
        except zmq.ZMQError as error:
            self._socket.close()
            raise ValueError(f"{address!r} is not a worker's address: {error}") from error
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.FD, self._read)
        self._ping()

    @property
    def silent(self) -> bool:
        return self._unanswered * PING_SECONDS > self._timeout

    @property
    def alive(self) -> bool:
        return self.status is not None and self.status.state == "ready" and not self.silent

    @property
    def open_jobs(self) -> int:
        return len(self._listeners)

    def submit(self, request: Generate | Lend | Operate, listener: Listener) -> None:
        self._listeners[request.job] = listener
        self._send(request)

    def cancel(self, job: int, choice: int | None = None) -> None:
        """Stop one choice, or the whole job, whose listener then hears nothing more."""
        if job in self._listeners:
            if choice is None:
                del self._listeners[job]
            self._send(Cancel(job, choice))

    def command(self, message: Drain | SetRole | Recall) -> None:
        """It may be lost, so repeat it until it has taken effect."""
        self._send(message)

    def close(self) -> None:
        if self._socket.closed:
            return
        self._timer.cancel()
        self._loop.remove_reader(self._socket.FD)
        self._lose(list(self._listeners), "is no longer in use")
        self._socket.close()

    def _send(self, message: ToWorker) -> None:
        # A message that does not fit is dropped; the next ping that arrives brings that to light.
        with contextlib.suppress(zmq.Again):
            self._socket.send(encode(message), _NOW)
        if self._has_mail():  # sending may have used up the descriptor's signal
            self._loop.call_soon(self._read)

    def _has_mail(self) -> bool:
        return bool(cast(int, self._socket.get(_EVENTS)) & _READABLE)

    def _ping(self) -> None:
        self._send(Ping(list(self._listeners)))
        self._timer = self._loop.call_later(PING_SECONDS, self._count_ping)

    def _count_ping(self) -> None:
        self._unanswered += 1
        if self.silent:
            self._lose(list(self._listeners), f"was silent for {self._timeout:g} s")
        self._ping()

    def _read(self) -> None:
        """The descriptor signals only once, so this takes all that has come."""
        while not self._socket.closed and self._has_mail():
            try:
                message = _decoder.decode(self._socket.recv(_NOW))
            except BadFrameError as error:
                _log.warning("dropped a frame from %s: %s", self.address, error)
                continue
            self._unanswered = 0
            if isinstance(message, Report):
                self._deliver(message)
                continue
            self.status = message
            self.on_status(message)
            self._lose(message.unknown_jobs, "does not hold the job")
            if message.state not in ("ready", "draining"):
                self._lose(list(self._listeners), f"is {message.state}")

    def _deliver(self, report: Report) -> None:
        for output in report.outputs:
            if listener := self._listeners.get(output.job):
                listener(output)
        for ended in report.ended:
            if listener := self._listeners.pop(ended.job, None):
                listener(ended)

    def _lose(self, jobs: list[int], why: str) -> None:
        if jobs:
            message = f"the worker at {self.address} {why}"
            self._deliver(Report(ended=[Ended(job, "lost", message) for job in jobs]))
