"""A worker's jobs: it turns them into sequences and transfers, and reports their outputs."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from baton.engine.engine import Engine
from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Cancel, Ended, ErrorKind, Generate, Lend, Output, Report
from baton.proto.kv import Destination
from baton.proto.ranks import Sent
from baton.services.worker.disk.reader import DiskRead
from baton.services.worker.disk.tier import DiskTier
from baton.services.worker.transfer.borrow import Borrow
from baton.services.worker.transfer.hand_over import HandOver
from baton.services.worker.transfer.pull import Pull, Pulls
from baton.services.worker.transfer.push import Push, PushStats


@dataclass
class Job:
    id: int
    open_choices: set[int]  # those that have not ended
    pull: Pull | DiskRead | None = None
    push: Push | None = None
    ending: Ended | None = None  # set when the job ends, and reported once its KV has been sent
    # True for a hand-over whose answer may outgrow this worker's context, but not the receiver's.
    outgrows_context: bool = False
    names_weights: bool = False  # False if its client knows nothing of pauses
    # Both are set only while the job has a limit on its time in the queue: until its first output.
    queued_seq: Sequence | None = None
    queue_deadline: float | None = None

    @property
    def queue_seconds_left(self) -> float | None:
        if self.queue_deadline is None:
            return None
        return max(self.queue_deadline - time.monotonic(), 0)


class Jobs:
    """Use it from the engine's thread. `flush` gives `send` all that there is to report."""

    def __init__(
        self,
        engine: Engine,
        pulls: Pulls,
        disk: DiskTier | None,
        max_waiting: int,
        send: Callable[[Report], None],
        wake: Callable[[], None],
    ) -> None:
        self._engine, self._pulls, self._kv, self._disk = engine, pulls, pulls.local, disk
        self._max_waiting, self._send, self._wake = max_waiting, send, wake
        self.live: dict[int, Job] = {}
        self.push_stats = PushStats()
        self._report, self._last_unblocked = Report(), time.monotonic()

    def accept(self, request: Generate, arrived: float) -> None:
        if request.head_start == request.job:  # the real job for this prompt is on its way
            self._report.ended.append(Ended(request.job))
            return
        # Having output is no exemption, since a client can resume one stream any number of times.
        if not request.admitted and self._engine.num_queued >= self._max_waiting:
            self._report.ended.append(Ended(request.job, "busy", "its queue is full"))
            return
        job = Job(request.job, set(request.choices), names_weights=bool(request.weights))
        room = self._engine.model.context - len(request.prompt)
        if request.hands_over and len(request.output) < room < request.params.max_tokens:
            job.outgrows_context = True  # harmless, since only one token is sampled here
            request = replace(request, params=replace(request.params, max_tokens=room))
        seq = self._engine.sequence_for(request)
        seq.stage_start = arrived
        if request.max_queue_seconds is not None:
            job.queued_seq, job.queue_deadline = seq, arrived + request.max_queue_seconds
        if request.destination:
            job.push = self._new_push(job.id, request.destination, len(seq.tokens))
        if request.source and not request.hands_over:
            seq.source = job.pull = HandOver(
                self._pulls,
                seq,
                request,
                job,
                vocab_size=self._engine.model.spec.vocab_size,
                emit=self._emit,
                refuse=lambda message: self.end(job, "busy", message),
            )
        elif request.prefix_from and not seq.needs_all_states:
            seq.source = job.pull = Borrow(self._pulls, seq, request.prefix_from)
        elif self._disk:
            seq.source = job.pull = self._disk.source_for(seq)
        self.live[job.id] = job
        self._engine.submit(seq, self._wake)

    def lend(self, request: Lend) -> None:
        push = self._new_push(request.job, request.destination, end := len(request.tokens))
        table, count = self._engine.find_kv(request.tokens, request.scope, request.media)
        ending = Ended(request.job, sent_tokens=count)
        job = self.live[request.job] = Job(request.job, set(), push=push, ending=ending)
        if count == end or not self._kv.cache.transfers.is_all_or_nothing(
            request.destination.start, end
        ):
            push.send(table, count)
        self._retire(job)

    def cancel(self, cancel: Cancel) -> None:
        job = self.live[cancel.job]
        job.open_choices -= job.open_choices if cancel.choice is None else {cancel.choice}
        if not job.open_choices:
            self.end(job, "lost" if cancel.choice is None else None, "it was cancelled")
        self._engine.cancel(job.id, keep=job.open_choices)

    def recall(self, job_id: int) -> None:
        """Gives a job back, unless its source has been asked for the prompt."""
        if (job := self.live.get(job_id)) and job.pull and not job.pull.begun:
            self.end(job, "recalled")

    def after_step(self, outputs: list[Output]) -> None:
        """Pushes the KV that the step computes, and notes its outputs and failures."""
        for seq in self._engine.queues.running:
            # Not before a step is launched: a draft model fills its part of a cached prefix in the
            # prompt's first step.
            if seq.hands_over and seq.num_in_flight_tokens:
                push = self.live[seq.job].push
                assert push is not None
                push.send(seq.block_table, seq.num_computed_tokens + seq.num_in_flight_tokens)
        self._emit(outputs)
        while self._engine.failures:
            failed, why = self._engine.failures.popitem()
            if job := self.live.get(failed):
                self.end(job, "invalid", why)

    def on_sent(self, sent: Sent) -> None:
        job = self.live[self._kv.job_of(sent.job)]
        assert job.push is not None
        job.push.on_sent(sent)
        if sent.error:
            self.end(job, "lost", sent.error)
        else:
            self._retire(job)

    def end(self, job: Job, error: ErrorKind | None = None, message: str = "") -> None:
        job.open_choices.clear()
        job.ending = Ended(job.id, error, message, intact=job.pull.intact if job.pull else None)
        if job.pull:
            job.pull.close()
        self._engine.cancel(job.id, keep=job.open_choices)
        self._retire(job)

    def end_all(self, error: ErrorKind) -> None:
        for job in [job for job in self.live.values() if not job.ending]:
            self.end(job, error if job.names_weights else "lost", "the worker is paused")

    def check_deadlines(self) -> None:
        self._refuse_overdue()
        self._end_if_blocked_by_quarantine()

    def report_end(self, ended: Ended) -> None:
        """Adds to the next report the end of a job that was never accepted here."""
        self._report.ended.append(ended)

    def flush(self) -> None:
        if self._report.outputs or self._report.ended:
            self._send(self._report)
            self._report = Report()

    def _emit(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (job := self.live.get(output.job)) is None:
                continue
            job.queued_seq = job.queue_deadline = None
            if output.choice not in job.open_choices:
                # It was cancelled before it had a sequence of its own.
                self._engine.cancel(job.id, keep=job.open_choices)
                continue
            if job.outgrows_context and output.finish == "length":
                output.finish = None
            self._report.outputs.append(output)
            if output.finish or job.push:
                job.open_choices.remove(output.choice)
                if not job.open_choices:
                    self.end(job)

    def _new_push(self, job: int, destination: Destination, end: int) -> Push:
        return Push(self._kv, self.push_stats, job, destination, end)

    def _retire(self, job: Job) -> None:
        """Reports an ended job and forgets it, unless its KV is still being sent."""
        if job.ending and not (job.push and job.push.sending):
            self._report.ended.append(job.ending)
            del self.live[job.id]

    def _refuse_overdue(self) -> None:
        """Ends the jobs that are still queued at their deadline."""
        queues, now = self._engine.queues, time.monotonic()
        for job in [job for job in self.live.values() if now > (job.queue_deadline or now)]:
            # Once a prompt has gone to its source, the source enforces the deadline.
            at_source = job.queued_seq in queues.receiving and job.pull and job.pull.computes
            if not (job.ending or at_source or job.queued_seq in queues.running):
                self.end(job, "busy", "it waited too long in the queue")

    def _end_if_blocked_by_quarantine(self) -> None:
        """Ends the first queued job as "lost" if only quarantined blocks keep it from starting.

        A quarantine has no deadline, so the job is better off on another worker.
        """
        queues = self._engine.queues
        first = next(iter(queues), None)
        if first is None or not self._pulls.quarantines or queues.running or queues.receiving:
            self._last_unblocked = time.monotonic()
        elif time.monotonic() - self._last_unblocked > self._pulls.timeout:
            self.end(self.live[first.job], "lost", "too many of its blocks are in quarantine")
            self._last_unblocked = time.monotonic()
