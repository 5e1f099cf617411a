"""All ranks of a worker, driven from the first. Each gets every command, in the same order."""

import fcntl
import logging
import os
import socket
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Self

import msgspec

from baton.engine.engine import Pending
from baton.engine.pooling.runner import PendingVectors
from baton.proto.codec import Decoder, encode
from baton.proto.media import RunTower
from baton.proto.ranks import Command, Event, RankEndpoints, TransferCommand
from baton.proto.steps import Moves, PackedStep, Steering, StepPlan
from baton.services.common.processes import python_module
from baton.services.worker.ranks.deferred import DeferredRank
from baton.services.worker.ranks.local import COLLECTIVE_TIMEOUT, LocalRank, PoolingRank, RankSetup

_FOLLOWER_MODULE = "baton.services.worker.ranks.follower"

_log = logging.getLogger(__name__)


class _Follower:
    """The first rank's handle on the process of another rank."""

    def __init__(self, setup: RankSetup, notify: Callable[[Event], None]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module(_FOLLOWER_MODULE), str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        self.pipe = Connection(ours.detach())  # used for bytes only: nothing is pickled
        self.pipe.send_bytes(msgspec.msgpack.encode(setup))
        self.endpoints: Future[RankEndpoints] = Future()
        self._stopping = False
        threading.Thread(target=self._read, args=(setup, notify), daemon=True).start()

    def stop(self) -> None:
        self._stopping = True
        self._process.kill()
        self._process.wait(30)

    def _read(self, setup: RankSetup, notify: Callable[[Event], None]) -> None:
        events: Decoder[Event] = Decoder(Event)
        try:
            first = self.pipe.recv_bytes()
            self.endpoints.set_result(Decoder[RankEndpoints](RankEndpoints).decode(first))
            while True:
                notify(events.decode(self.pipe.recv_bytes()))
        except (EOFError, OSError):
            if not self._stopping:  # exit from here: the main thread may be in a collective
                _log.error("rank %d has ended, so this worker ends", setup.rank)
                setup.remove_rendezvous()
                os._exit(1)


class _Ranks(ABC):
    """A context manager that starts the ranks and loads the model.

    `notify` gets the ranks' transfer events, from any thread.
    """

    def __init__(self, setup: RankSetup, notify: Callable[[Event], None]) -> None:
        self._setup, self._notify = setup, notify
        self._followers: list[_Follower] = []

    def __enter__(self) -> Self:
        if self._setup.engine.ranks > 1:
            folder = tempfile.mkdtemp(prefix="baton-")
            # The lock keeps systemd-tmpfiles from deleting the folder as old.
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
            self._setup = replace(self._setup, rendezvous=os.path.join(folder, "ranks"))
        setup = self._setup
        try:
            for rank in range(1, setup.engine.ranks):
                self._followers.append(_Follower(replace(setup, rank=rank), self._notify))
            self._load(setup)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for follower in self._followers:
            follower.stop()
        self._setup.remove_rendezvous()

    @abstractmethod
    def _load(self, setup: RankSetup) -> None:
        """Loads the first rank, while the others load theirs."""

    def _broadcast(self, command: Command | PackedStep) -> None:
        frame = encode(command) if self._followers else b""
        for follower in self._followers:
            follower.pipe.send_bytes(frame)


class RankGroup(_Ranks):
    """The executor of an `Engine`."""

    def _load(self, setup: RankSetup) -> None:
        own = LocalRank(setup, self._notify)
        seconds = COLLECTIVE_TIMEOUT.total_seconds()
        others = [follower.endpoints.result(seconds) for follower in self._followers]
        every = own.endpoints, *others
        self.model, self.endpoints = own.model, tuple(each.kv for each in every)
        self.media_endpoints = tuple(each.media for each in every if each.media)
        self._own = DeferredRank(own) if setup.engine.pipeline_parallel_size > 1 else own

    def launch(self, plan: StepPlan) -> Pending:
        self._broadcast(plan)
        return self._own.launch(plan)

    def steer(self, steering: Steering) -> None:
        self.execute(steering)

    def move(self, moves: Moves) -> None:
        self.execute(moves)

    def run_tower(self, command: RunTower) -> None:
        self.execute(command)

    def execute(self, command: Steering | Moves | RunTower | TransferCommand) -> None:
        self._broadcast(command)
        self._own.execute(command)


class PoolingRanks(_Ranks):
    """The executor of a `PoolingEngine`."""

    def _load(self, setup: RankSetup) -> None:
        self.model = PoolingRank(setup).model  # its warm-up waits for the other ranks

    def launch(self, step: PackedStep) -> PendingVectors:
        self._broadcast(step)
        return self.model.runner.launch(step)
