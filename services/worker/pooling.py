"""The engine thread's loop for an encoder. It has no KV, so a job is all that there is to track."""

import contextlib
import time
from queue import Empty, SimpleQueue

from baton.engine.pooling.engine import PoolingEngine
from baton.proto.control import (
    AdminJob,
    Cancel,
    Drain,
    Encode,
    Ended,
    ErrorKind,
    Generate,
    Lend,
    Report,
    SetRole,
)
from baton.services.worker.control import EngineMessage
from baton.services.worker.health import Health
from baton.services.worker.network import Network
from baton.services.worker.profiler import Profiler

_TICK_SECONDS, _IDLE_SECONDS = 0.02, 1.0  # between updates of the load, with and without jobs


class PoolingWorker:
    """The engine thread's loop for an encoder, in place of `Worker`."""

    def __init__(
        self,
        health: Health,
        engine: PoolingEngine,
        network: Network,
        inbox: SimpleQueue[object],
        *,
        profiler: Profiler,
        max_waiting: int,
    ) -> None:
        self._health, self._engine, self._network, self._inbox = health, engine, network, inbox
        self._profiler, self._max_waiting = profiler, max_waiting
        self._deadlines: dict[int, float] = {}  # of the jobs that may queue only so long
        self._report = Report()

    def submit(self, message: EngineMessage) -> None:
        self._inbox.put(message)

    def run(self) -> None:
        """Serves until the worker has drained."""
        while not self._health.drained:
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            outputs = self._engine.step()
            self._report.outputs += outputs or []
            self._report.ended += [Ended(output.job) for output in outputs or ()]
            if outputs is None or time.monotonic() - self._health.updated > _TICK_SECONDS:
                self._tick()
            if self._report.ended:
                self._network.report(self._report)
                self._report = Report()
            if outputs is None and not self._health.drained:
                with contextlib.suppress(Empty):
                    self._handle(self._inbox.get(timeout=_IDLE_SECONDS))

    def _handle(self, item: object) -> None:
        match item:
            case Generate() | AdminJob():
                try:
                    self._accept(item) if isinstance(item, Generate) else self._operate(item)
                except ValueError as error:
                    self._end(item.job, "invalid", str(error))
            case Lend() | Encode():
                self._end(item.job, "invalid", "this model has no KV and no tower")
            case Cancel() if item.job in self._engine.packs:
                self._engine.cancel(item.job)
                self._end(item.job, "lost", "it was cancelled")
            case Drain():
                self._health.drain()
            case SetRole():
                self._health.set_role(item.role)

    def _accept(self, request: Generate) -> None:
        if not request.admitted and self._engine.num_queued >= self._max_waiting:
            self._end(request.job, "busy", "its queue is full")
            return
        self._engine.submit(self._engine.sequence_for(request))
        if request.max_queue_seconds is not None:
            self._deadlines[request.job] = time.monotonic() + request.max_queue_seconds

    def _operate(self, request: AdminJob) -> None:
        if request.adapter:
            raise ValueError("an encoder takes no adapter")
        commands = {"start-profile": self._profiler.start, "stop-profile": self._profiler.stop}
        command = commands.get(request.command)  # there is no cache to reset
        self._end(request.job, None, command() if command else "")

    def _end(self, job: int, error: ErrorKind | None, message: str) -> None:
        self._report.ended.append(Ended(job, error, message))

    def _tick(self) -> None:
        """Checks deadlines, and updates the worker's load."""
        self._profiler.check_deadline()
        now = time.monotonic()
        for job, deadline in list(self._deadlines.items()):
            if (pack := self._engine.packs.get(job)) is None or pack.started:
                del self._deadlines[job]
            elif now > deadline:
                self._engine.cancel(job)
                self._end(job, "busy", "it waited too long in the queue")
        load = self._engine.load()
        self._health.update(load, busy=bool(self._engine.packs), queue=load.waiting)
