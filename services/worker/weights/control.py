"""Decides when a worker takes jobs, and takes its ranks through each `WeightsJob`.

Weights are written and memory is freed only while the worker has no job at all. A request that is
kept across a pause is ended here too, and its gateway continues it from its tokens.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from baton.engine.engine import Engine
from baton.proto import weights as ops
from baton.proto.control import Ended, ErrorKind, Generate, Lend, Output

# A request such as a beam search sends its next job within this time after its last.
_QUIET_SECONDS = 0.1
_ABANDONED_SECONDS = 600  # then the tensors of a trainer that has not finished are dropped
_OWN_DISCARD, _OWN_RELEASE = -1, -2  # ids for the jobs that no client has sent

_log = logging.getLogger(__name__)


class Host(Protocol):
    """What `WeightsControl` needs of its worker."""

    def run_on_ranks(self, job: ops.WeightsJob) -> None: ...

    def end_jobs(self, error: ErrorKind) -> None: ...

    def send(self, message: Output | Ended) -> None: ...

    def announce(self, status: ops.WeightsStatus) -> None:
        """Tells all clients at once, ahead of any message that is sent later."""


@dataclass
class _OnRanks:
    then: Callable[[bool], None]  # with True if all ranks succeeded
    done: list[ops.RankDone] = field(default_factory=list)


@dataclass
class _Waiting:
    job: int
    then: Callable[[], None]
    otherwise: Callable[[], None]
    deadline: float = field(default_factory=lambda: time.monotonic() + ops.CLOSE_SECONDS)


class WeightsControl:
    """Pauses a worker, puts it to sleep and updates its weights. Use it from the engine thread."""

    def __init__(self, host: Host, engine: Engine) -> None:
        self._host, self._engine, self._config = host, engine, engine.config
        self._update: ops.Update | None = None
        reloader = engine.model.reloader
        self._is_stale = not reloader.store.resume_reading(reloader.identity["target"])
        # Any of these three closes the worker.
        self._is_paused = self._is_updating = False
        self._asleep: set[str] = set()  # memory tags, and "scheduling"
        self._pause_stamp = 0
        self._is_emptied = False  # True if it is closed to the requests that have begun too
        self._claim: int | None = None  # the id of the job that has it
        self._closing_job: int | None = None
        self._is_reading_transfer = False  # True if the claim has opened a trainer's tensors
        self._serves_on = self._is_releasing = self._is_moving_memory = False
        self._on_ranks: dict[int, _OnRanks] = {}
        self._waiting: list[_Waiting] = []
        self._idle_since: float | None = 0
        self._last_transfer: float | None = None
        self._announced = self.status

    @property
    def status(self) -> ops.WeightsStatus:
        model, phase = self._engine.model, self._phase
        return ops.WeightsStatus(
            weights=model.weights,
            fingerprint=model.fingerprint,
            tower=model.runner.towers.fingerprint if model.runner.towers else "",
            update=self._update,
            phase=phase,
            is_stale=self._is_stale,
            is_outgoing=self._claim is not None and self._serves_on,
            is_paused=self._is_paused,
            pause_stamp=self._pause_stamp,
            is_asleep=bool(self._asleep),
            shares=model.reloader.store.shares,
        )

    @property
    def is_waiting(self) -> bool:
        """True if `advance` should be called again soon."""
        return bool(self._waiting)

    @property
    def _phase(self) -> ops.Phase:
        if not (self._is_paused or self._is_updating or self._asleep):
            return "serving"
        return "closed" if self._is_emptied else "finishing"

    def refusal(self, request: Generate | Lend) -> Ended | None:
        """The reply that refuses a job, as in a pause or an update, or None if it may start."""
        phase, is_wanted = self._phase, not self._is_stale
        if isinstance(request, Generate):
            # A gateway that names no weights would put the first ones' name on the answer.
            named = request.weights or (None if self._update else self._engine.model.weights)
            is_wanted &= named == self._engine.model.weights
            is_wanted &= phase == "serving" or request.continues or request.hands_over
        if is_wanted and phase != "closed":
            self._idle_since = None
            return None
        knows_holds = isinstance(request, Generate) and request.weights
        return Ended(request.job, "held" if knows_holds else "busy", "it is paused or updated")

    def handle(self, job: ops.WeightsJob) -> None:
        try:
            self._handle(job.job, job.operation)
        except ValueError as error:
            self._host.send(Ended(job.job, "invalid", str(error)))
        self._announce()

    def on_cancel(self, job: int) -> None:
        """Releases the worker if `job` is its claim, whose gateway may have died."""
        if job == self._claim and not self._is_releasing:
            self._release(_OWN_RELEASE)

    def on_done(self, done: ops.RankDone) -> None:
        (running := self._on_ranks[done.job]).done.append(done)
        if len(running.done) < self._config.ranks:
            return
        del self._on_ranks[done.job]
        error = next((each.error for each in running.done if each.error), "")
        running.then(not error)
        self._announce()
        results = [each.result for each in sorted(running.done, key=lambda each: each.rank)]
        message = error or msgspec.json.encode(results).decode()
        self._host.send(Ended(done.job, "invalid" if error else None, message))

    def advance(self, is_idle: bool) -> None:
        """Goes on with whatever waits for the worker to empty. Call it now and then.

        `is_idle` means no job, no step and no block in use.
        """
        now = time.monotonic()
        if is_idle and self._idle_since is None:
            self._idle_since = now
        is_quiet = self._idle_since is not None and now - self._idle_since > _QUIET_SECONDS
        if is_idle and is_quiet and self._phase == "finishing":
            self._is_emptied = True
            self._announce()
        waiting, self._waiting = self._waiting, []
        for each in waiting:
            if is_idle and self._phase == "closed":
                each.then()
            elif self._phase == "serving" or now > each.deadline:
                each.otherwise()
                why = f"requests still ran after {ops.CLOSE_SECONDS} s, or the worker was resumed"
                self._host.send(Ended(each.job, "busy", why))
            else:
                self._waiting.append(each)
        if now - (self._last_transfer or now) > _ABANDONED_SECONDS and self._claim is None:
            self._last_transfer = None
            self._run(_OWN_DISCARD, ops.Discard())
        if waiting:
            self._announce()

    def _handle(self, job: int, operation: ops.Operation) -> None:
        if self._config.shares_experts and not isinstance(operation, ops.Pause | ops.Resume):
            raise ValueError("replicas that share experts can neither sleep nor take new weights")
        match operation:
            case ops.Pause(stamp=stamp) | ops.Resume(stamp) if stamp < self._pause_stamp:
                raise ValueError("a later pause or resume has reached it first")
            case ops.Pause(mode, clears_cache, stamp):
                self._is_paused, self._pause_stamp = True, stamp
                self._empty(job, mode, lambda: self._finish_pause(job, clears_cache))
            case ops.Resume(stamp):
                self._is_paused, self._pause_stamp = False, stamp
                self._end(job)
            case ops.Sleep() | ops.Wake():
                self._sleep_or_wake(job, operation)
            case ops.Outdate(stamp):
                has_missed_it = (self._update.stamp if self._update else 0) < stamp
                self._is_stale |= has_missed_it and self._claim is None
                self._end(job)
            case ops.Claim() if self._claim is not None:
                self._host.send(Ended(job, "busy", "another update is under way"))
            case ops.Claim(serves_on):
                self._claim, self._serves_on = job, serves_on
                self._announce()
                self._host.send(Output(job, 0, 0, []))
            case ops.Open() | ops.Close() | ops.Check() | ops.Write() | ops.Release():
                self._handle_claimed(job, operation)
            case ops.Describe():
                self._run(job, operation)
            case _:
                if self._is_reading_transfer:
                    raise ValueError("another update is under way")
                self._last_transfer = time.monotonic()
                self._run(job, operation)

    def _handle_claimed(self, job: int, operation: ops.ClaimedOperation) -> None:
        if operation.claim != self._claim or self._is_releasing:
            raise ValueError("the update has lost its claim on the worker")
        match operation:
            case ops.Open(path=path):
                self._is_reading_transfer = not path
                self._run(job, operation)
            case ops.Close(mode=mode):
                self._is_updating, self._closing_job = True, job
                self._empty(job, mode, lambda: self._run(job, operation))
            case ops.Release():
                self._release(job)
            case _ if not self._is_updating or self._phase != "closed" or self._waiting:
                raise ValueError("the worker has not been closed")
            case ops.Write(update=update):
                if self._update and update.stamp < self._update.stamp:
                    raise ValueError("the worker has a later update")
                self._run(job, operation, lambda is_done: self._note_written(update, is_done))
            case _:
                self._run(job, operation)

    def _note_written(self, update: ops.Update, is_done: bool) -> None:
        self._is_stale = not is_done
        if is_done:
            self._update = update
            self._engine.adopt_weights()
            _log.info("now serving weights %.16s", update.weights)
        else:
            _log.error("an update failed halfway, so this worker serves nothing until the next")

    def _release(self, job: int) -> None:
        def reopen(is_intact: bool) -> None:
            assert self._claim is not None
            self._is_stale |= not is_intact
            self._host.send(Ended(self._claim))
            self._claim = None
            self._is_updating = self._is_releasing = self._is_reading_transfer = False

        # A `Close` that still waits must not reach the ranks after this.
        for each in [each for each in self._waiting if each.job == self._closing_job]:
            self._waiting.remove(each)
            self._host.send(Ended(each.job, "invalid", "the update was given up"))
        self._is_releasing = True
        self._run(job, ops.Release(0), reopen)

    def _sleep_or_wake(self, job: int, operation: ops.Sleep | ops.Wake) -> None:
        if self._is_moving_memory or self._claim is not None:
            raise ValueError("an update, a sleep or a wake-up is under way")
        frees_memory = isinstance(operation, ops.Sleep) and operation.level > 0
        if frees_memory and not self._config.enable_sleep_mode:
            raise ValueError(ops.NO_SLEEP_MODE)
        self._is_moving_memory = True

        def finish(is_done: bool = False) -> None:
            self._is_moving_memory = False
            if is_done and isinstance(operation, ops.Wake):
                self._asleep.difference_update(operation.tags)
                if self._asleep == {"scheduling"}:
                    self._asleep.clear()

        def fall_asleep() -> None:
            if frees_memory:
                self._asleep |= {"weights", "kv_cache"}
                self._engine.move_blocks()
                self._engine.reset_caches()
            self._run(job, operation, finish)

        if isinstance(operation, ops.Wake):
            self._run(job, operation, finish)
        else:
            self._asleep.add("scheduling")
            self._empty(job, operation.mode, fall_asleep, finish)

    def _finish_pause(self, job: int, clears_cache: bool) -> None:
        if clears_cache:
            self._engine.reset_caches()
        self._end(job)

    def _empty(
        self,
        job: int,
        mode: ops.PauseMode,
        then: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
    ) -> None:
        """Calls `then` once no job is left. The caller has closed the worker."""
        self._waiting.append(_Waiting(job, then, otherwise))
        if mode != "wait":
            self._is_emptied = True
            self._announce()
            self._host.end_jobs("kept" if mode == "keep" else "aborted")

    def _run(
        self, job: int, operation: ops.Operation, then: Callable[[bool], None] = lambda _: None
    ) -> None:
        self._on_ranks[job] = _OnRanks(then)
        self._host.run_on_ranks(ops.WeightsJob(job, operation))

    def _end(self, job: int) -> None:
        self._announce()
        self._host.send(Ended(job, message="[]"))

    def _announce(self) -> None:
        self._is_emptied &= self._phase != "serving"
        if (status := self.status) != self._announced:
            self._announced = status
            self._host.announce(status)
