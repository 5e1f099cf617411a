"""The client's end of a worker's control socket, for gateways and for other workers."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

import zmq

from baton.proto.codec import BadFrameError, Decoder, encode
from baton.proto.control import (
    AdminJob,
    Cancel,
    Drain,
    Encode,
    Ended,
    FromWorker,
    Generate,
    Lend,
    Mark,
    Output,
    Ping,
    Provide,
    Recall,
    Report,
    SetRole,
    Status,
    ToWorker,
    Wanted,
)
from baton.proto.secret import secure_client
from baton.proto.weights import WeightsJob
from baton.services.common.loop_socket import LoopSocket

PING_SECONDS = 0.25
PAUSE_SECONDS = 30.0  # how long jobs stay with a silent worker while no other worker answers
QUEUED_MESSAGES = 100_000

Listener = Callable[[Output | Ended], None]

_log = logging.getLogger(__name__)
_decoder: Decoder[FromWorker] = Decoder(FromWorker)


def new_job_id() -> int:
    return secrets.randbits(63)


class WorkerLink:
    """Sends jobs to one worker, and pings it to see that it is alive. Use it on one event loop.

    Each job's listener gets its outputs and then exactly one `Ended`, unless the job is cancelled.
    If the worker is silent for `timeout` seconds, or reports that it has stalled or is stopping,
    its jobs end as "lost". The link keeps pinging, and is alive again if the worker recovers.

    When all workers fall silent together, their machine has probably paused, and the jobs have
    nowhere to go. So silence ends jobs only while `others_answer` is true, or once the worker's
    port is closed or `PAUSE_SECONDS` have passed.
    """

    def __init__(self, address: str, timeout: float, secret: str | None = None) -> None:
        self.address = address
        self.status: Status | None = None
        self.on_status: Callable[[Status], None] = lambda _: None
        self.on_wanted: Callable[[Wanted], None] = lambda _: None
        self.others_answer: Callable[[], bool] = lambda: True
        self.lost = False  # True from when silence ends the jobs until the worker answers again
        self._timeout = timeout
        # Silence is counted in pings, so that a pause of this process is not blamed on the worker.
        self._unanswered = 0
        self._unexcused = 0  # consecutive unanswered pings during which other workers answered
        self._port_closed = False
        self._redials: zmq.Socket[bytes] | None = None  # a monitor, while the port is in doubt
        self._listeners: dict[int, Listener] = {}
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        socket = self._dealer = context.socket(zmq.DEALER)
        socket.routing_id = self.name = secrets.token_hex(8).encode()  # survives a reconnection
        socket.linger, socket.ipv6, socket.hwm = 0, True, QUEUED_MESSAGES
        secure_client(socket, secret)
        try:
            socket.connect(address)
        except zmq.ZMQError as error:
            socket.close()
            raise ValueError(f"{address!r} is not a worker's address: {error}") from error
        self._socket, self._loop = LoopSocket(socket, self._receive), asyncio.get_running_loop()
        self._ping()

    @property
    def silent(self) -> bool:
        """True if the worker has not answered for longer than the timeout."""
        return self._unanswered * PING_SECONDS > self._timeout

    @property
    def alive(self) -> bool:
        """True if the worker answers pings and takes new jobs."""
        return self.status is not None and self.status.state == "ready" and not self.silent

    @property
    def answers(self) -> bool:
        """True if the worker is alive, and has answered within the last half of the timeout."""
        return self.alive and self._unanswered * PING_SECONDS <= self._timeout / 2

    @property
    def open_jobs(self) -> int:
        return len(self._listeners)

    def submit(
        self, request: Generate | Lend | AdminJob | WeightsJob | Encode, listener: Listener
    ) -> None:
        self._listeners[request.job] = listener
        self._send(request)

    def cancel(self, job: int, choice: int | None = None) -> None:
        """Stops one choice, or the whole job. A cancelled job's listener is not called again."""
        if job in self._listeners:
            if choice is None:
                del self._listeners[job]
            self._send(Cancel(job, choice))

    def command(self, message: Drain | SetRole | Recall | Provide | Mark) -> None:
        """Sends a message that has no reply. It may be lost, so repeat it until it takes effect."""
        self._send(message)

    def close(self) -> None:
        if self._socket.closed:
            return
        self._timer.cancel()
        self._stop_checking_port()
        self._lose(list(self._listeners), "is no longer in use")
        self._socket.close()

    def _send(self, message: ToWorker) -> None:
        # A full socket drops the message. The next ping's answer then lists its job as unknown.
        self._socket.send(encode(message))

    def _ping(self) -> None:
        self._send(Ping(list(self._listeners)))
        self._timer = self._loop.call_later(PING_SECONDS, self._count_ping)

    def _count_ping(self) -> None:
        self._unanswered += 1
        self._unexcused += 1
        seconds = self._unanswered * PING_SECONDS
        quiet = self.status is not None and seconds > self._timeout / 2 and not self.lost
        if quiet and not self.others_answer():
            self._unexcused = 0
            self._check_port()
        else:
            self._stop_checking_port()
        overdue = self._unexcused * PING_SECONDS > self._timeout or seconds > PAUSE_SECONDS
        self.lost |= self.silent and (overdue or self._port_closed)
        if self.lost:
            self._lose(list(self._listeners), f"was silent for {seconds:g} s")
        self._ping()

    def _check_port(self) -> None:
        """Tells a dead worker, whose port the socket keeps dialling, from a paused one.

        A connection made only to try the port would count as a failed handshake at the worker.
        """
        if self._redials is not None:
            self._port_closed |= bool(self._redials.poll(0))
            return
        with contextlib.suppress(zmq.ZMQError):  # out of sockets: `PAUSE_SECONDS` still holds
            name = f"inproc://{secrets.token_hex(8)}"
            self._redials = self._dealer.get_monitor_socket(zmq.Event.CONNECT_RETRIED, name)
        if self._redials is None:
            self._dealer.disable_monitor()

    def _stop_checking_port(self) -> None:
        if self._redials is not None:
            self._dealer.disable_monitor()  # first, or an event with no reader would block ZeroMQ
            self._redials.close(linger=0)
            self._redials = None

    def _receive(self, frames: list[bytes]) -> None:
        try:
            message = _decoder.decode(frames[0])
        except BadFrameError as error:
            _log.warning("dropped a frame from %s: %s", self.address, error)
            return
        self._unanswered = self._unexcused = 0
        self.lost = self._port_closed = False
        if isinstance(message, Report):
            self._deliver(message)
            return
        if isinstance(message, Wanted):
            self.on_wanted(message)
            return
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
        """Ends `jobs` with the error "lost"."""
        if jobs:
            message = f"the worker at {self.address} {why}"
            self._deliver(Report(ended=[Ended(job, "lost", message) for job in jobs]))
