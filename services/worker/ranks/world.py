"""All processes of a worker: they meet, pass messages, watch each other, and end together.

Rank 0 is the hub. It watches every other rank, and each of them watches it. Ranks are global here.
Nothing in this file uses torch, so a world can end while its main threads are stuck in collectives.
"""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, Self, TypeVar

import msgspec

from baton.proto.errors import SetupError
from baton.proto.secret import MISMATCH
from baton.proto.world import (
    End,
    Finished,
    Hello,
    Member,
    Posted,
    Roll,
    Share,
    Shared,
    WorldMessage,
)
from baton.services.common.logs import flush_log
from baton.services.worker.addresses import zmq_address
from baton.services.worker.ranks.mailbox import Line, open_mailbox
from baton.services.worker.ranks.meeting import Meeting, difference
from baton.services.worker.ranks.placement import Placement

# The longest wait for a rank that is alive. It is long, because ranks load at different speeds.
WAIT_SECONDS = 3600.0
# How long a rank may be silent, in units of --peer-timeout. Ending a worker costs much more than
# routing around it, and pinning a large host cache may stall all threads of a process that loads.
_SILENCE_SERVING, _SILENCE_LOADING = 3, 20
_END_SECONDS = 1.0  # for an `End` to get around

_Value = TypeVar("_Value")
_log = logging.getLogger(__name__)


class World:
    """A context manager around the life of a process. Nothing runs after it.

    An exception ends all processes. Without one, they end when every replica has left the context.
    Other threads call `on_frame` with each frame from `post`.
    """

    def __init__(
        self,
        placement: Placement,
        secret: str | None,
        facts: dict[str, str],
        peer_timeout: float,
        replicas: int = 1,
    ) -> None:
        self.placement, self.rank = placement, placement.rank
        self.on_frame: Callable[[bytes], None] = lambda _: None
        self.before_exit: Callable[[], None] = lambda: None
        self._secret, self._peer_timeout, self._replicas = secret, peer_timeout, replicas
        self._pipes: dict[int, tuple[Connection, threading.Lock]] = {}
        self._lines: dict[str, Line] = {}
        self._connecting, self._ending = threading.Lock(), threading.Lock()
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self._unhandled: list[WorldMessage] = []
        self._handling = threading.Lock()
        self._shares: dict[int, bytes] = {}
        self._gathered: SimpleQueue[list[bytes]] = SimpleQueue()
        self._finished: set[int] = set()
        self._gone: set[str] = set()  # the addresses of processes that have exited
        self._told_to_end, self._opened = threading.Event(), threading.Event()
        self._serving_lines: list[Line] = []  # they carry nothing, and only notice silence
        self._error: str | None = None

        port = placement.master_port if self.rank == 0 else 0
        self.address = open_mailbox(secret, placement.own_address, port, self._deliver)
        self._hub = zmq_address(placement.master, placement.master_port)
        self._hello = Hello(Member(self.rank, placement.host_name, self.address), facts)
        self._meeting = Meeting(placement, self._hello)
        self._opened.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> NoReturn:
        if error is None:
            self._finish()
        if isinstance(error, SystemExit):
            self._end_and_wait(None)
        culprit = self._name(self.rank)
        if isinstance(error, SetupError):
            is_own = self.rank and self._meeting.complete.is_set()
            self._end_and_wait(f"{culprit}: {error}" if is_own else str(error))
        time.sleep(2 * _END_SECONDS)  # a collective fails if another rank ends, and that says why
        if not self._ending.locked():
            traceback.print_exception(error)
        self._end_and_wait(f"{culprit} has failed: {error!r}")

    @property
    def members(self) -> list[Member]:
        return [member for _, member in sorted(self._meeting.members.items())]

    def add_pipe(self, rank: int, pipe: Connection) -> None:
        """Takes over the pipe to a parent or a child. It carries bytes only: nothing is pickled."""
        self._pipes[rank] = pipe, threading.Lock()

        def read() -> None:
            try:
                while True:
                    frame = pipe.recv_bytes()
                    self._deliver(Posted(frame))
            except (EOFError, OSError):
                self._lose(rank)

        threading.Thread(target=read, daemon=True).start()

    def meet(self) -> None:
        """Waits for all ranks. The world ends unless they arrive in time, with equal facts."""
        self._meeting.wait(lambda: self.send(0, self._hello) if self.rank else None)

    def gather(self, own: _Value, kind: Any) -> list[_Value]:
        """Every rank's value, of the type `kind`. All ranks call this, in the same order."""
        self.send(0, Share(self.rank, msgspec.msgpack.encode(own)))
        try:
            values = self._gathered.get(timeout=WAIT_SECONDS)
        except Empty:
            raise SetupError(f"other ranks are still starting after {WAIT_SECONDS:g} s") from None
        return [msgspec.msgpack.decode(value, type=kind) for value in values]

    def agree(self, facts: dict[str, str]) -> None:
        """Ends the world unless all ranks pass the same facts."""
        first, *others = map(Hello, self.members, self.gather(facts, dict[str, str]))
        if problem := next(filter(None, (difference(first, each) for each in others)), None):
            self._end_and_wait(problem)

    def start_serving(self) -> None:
        """Starts to notice a frozen rank within seconds. Call it once all ranks have loaded."""
        watched = map(self._address_of, [0] if self.rank else range(1, self.placement.size))
        self._serving_lines = [self._connect(address, _SILENCE_SERVING) for address in watched]

    def send(self, rank: int, message: WorldMessage) -> None:
        """Sends without waiting. Messages from one rank to another arrive in order."""
        self._line(self._address_of(rank)).send(message)

    def handle(self, kind: type[_Value], handler: Callable[[_Value], None]) -> None:
        """Has another thread call `handler` with each message of `kind`, earlier ones included."""
        with self._handling:
            self._handlers[kind] = handler
            for message in self._unhandled:
                if isinstance(message, kind):
                    handler(message)
            self._unhandled = [each for each in self._unhandled if not isinstance(each, kind)]

    def post(self, rank: int, frame: bytes) -> None:
        """Passes a frame to the `on_frame` of `rank`, in order, through a pipe if there is one."""
        if rank not in self._pipes:
            self.send(rank, Posted(frame))
            return
        pipe, writing = self._pipes[rank]
        with writing:
            pipe.send_bytes(frame)

    def _address_of(self, rank: int) -> str:
        return self._hub if rank == 0 and self.rank else self._meeting.members[rank].address

    def _line(self, address: str) -> Line:
        with self._connecting:
            if address not in self._lines:
                self._lines[address] = self._connect(address, _SILENCE_LOADING)
            return self._lines[address]

    def _connect(self, address: str, peer_timeouts: int) -> Line:
        on_break = functools.partial(self._on_break, address)
        return Line(self._secret, address, peer_timeouts * self._peer_timeout, on_break)

    def _on_break(self, address: str, in_handshake: bool) -> None:
        self._gone.add(address)
        if address == self._hub and self.rank and 0 not in self._meeting.members:
            if in_handshake:
                self._end(f"host 0 at {address} has refused this host: {MISMATCH}")
            return  # else that was an earlier run of host 0, and the next hello finds the new one
        for member in self.members:
            if self._address_of(member.rank) == address:
                self._lose(member.rank)

    def _lose(self, rank: int) -> None:
        if self.rank and rank != self.placement.parent:
            time.sleep(_END_SECONDS)  # it may have obeyed an `End` that is still on its way here
        self._end(f"{self._name(rank)} has ended or is frozen, so this worker ends")

    def _name(self, rank: int) -> str:
        member = self._meeting.members.get(rank)
        if self.placement.per_host == self.placement.size or member is None:
            return f"rank {rank}"
        return f"rank {rank} on {member.host}"

    def _deliver(self, message: WorldMessage) -> None:
        try:
            self._receive(message)
        except Exception as error:  # ranks that miss a message would wait for each other
            _log.exception("a message between ranks has failed")
            self._end(f"{self._name(self.rank)} has failed: {error!r}")

    def _receive(self, message: WorldMessage) -> None:
        match message:
            case Posted(frame):
                self.on_frame(frame)
            case Hello():
                self._opened.wait()  # no other message can come before the constructor has ended
                self._admit(message)
            case Roll(members):
                self._meeting.note(members)
            case Share(rank, value):
                self._shares[rank] = value
                if len(self._shares) == self.placement.size:
                    shares, self._shares = self._shares, {}
                    self._tell_all(Shared([shares[rank] for rank in sorted(shares)]))
            case Shared(values):
                self._gathered.put(values)
            case Finished(rank):
                self._finished.add(rank)
                if len(self._finished) == self._replicas:
                    self._end(None)
            case End(error):
                self._told_to_end.set()
                self._end(error)
            case _:
                with self._handling:
                    self._handlers.get(type(message), self._unhandled.append)(message)

    def _admit(self, hello: Hello) -> None:
        newcomer = self._line(hello.member.address)
        if self._meeting.complete.is_set():
            if hello.member not in self.members:  # a stray host must not end a running worker
                newcomer.send(End(f"the worker at {self.address} has all its hosts already"))
        elif self._error:
            newcomer.send(End(self._error))
        else:
            try:
                self._meeting.admit(hello)
                self._tell_all(Roll(self.members))
            except SetupError as error:
                self._end(str(error))

    def _tell_all(self, message: WorldMessage) -> None:
        for member in self.members:
            self.send(member.rank, message)

    def _finish(self) -> NoReturn:
        """Reports that this replica has finished, and waits for the world to end.

        It ends when all replicas have finished. --drain-timeout bounds that.
        """
        with contextlib.suppress(SystemExit):  # from a signal to stop at once
            self.send(0, Finished(self.rank))
            self._await_exit()
        self._end_and_wait(None)

    def _end_and_wait(self, error: str | None) -> NoReturn:
        self._end(error)
        self._await_exit()

    def _await_exit(self) -> NoReturn:
        while True:
            time.sleep(_END_SECONDS)

    def _end(self, error: str | None) -> None:
        """Starts the exit, for the first caller's reason, in a thread that no signal interrupts."""
        if self._ending.acquire(blocking=False):
            self._error = error
            threading.Thread(target=self._exit, args=[error], daemon=False).start()

    def _exit(self, error: str | None) -> NoReturn:
        try:
            if error and self.placement.parent is None:  # once for each tree of processes
                if self._serving_lines:
                    _log.error("%s", error)
                else:
                    print(f"error: {error}", file=sys.stderr)
            self._spread(End(error))
            with contextlib.suppress(OSError):
                self.before_exit()
            flush_log()
        finally:
            os._exit(1 if error else 0)

    def _spread(self, end: End) -> None:
        """Tells the others, and waits until they have heard: an exit drops unsent messages."""
        if self.rank:
            if 0 in self._meeting.members and not self._told_to_end.is_set():
                self.send(0, end)
                self._told_to_end.wait(_END_SECONDS)
            return
        others = set(self._lines) - {self.address}  # hosts that were turned away are among them
        for address in others:
            self._line(address).send(end)
        deadline = time.monotonic() + _END_SECONDS
        has_met = self._meeting.complete.is_set()  # else it stays, to tell those that still come
        while (others - self._gone or not has_met) and time.monotonic() < deadline:
            time.sleep(0.01)
