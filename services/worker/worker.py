"""The engine thread's loop: it takes messages from one queue, and steps the engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from baton.engine.cache.conversations import Turn
from baton.engine.engine import Engine
from baton.kv_transfer.disk.folder import Folder
from baton.proto.control import (
    AdminJob,
    Cancel,
    Drain,
    Encode,
    Ended,
    ErrorKind,
    Generate,
    Lend,
    Mark,
    Output,
    Provide,
    Recall,
    Report,
    SetRole,
)
from baton.proto.disk import DiskCommand
from baton.proto.hashing import split_hashes
from baton.proto.kv import Destination
from baton.proto.media import is_media_transfer
from baton.proto.ranks import Arrived, Dropped, Event, Released, Sent, TransferCommand
from baton.proto.weights import RankDone, WeightsJob, WeightsStatus
from baton.services.worker.admin import run_admin_job
from baton.services.worker.control import EngineMessage
from baton.services.worker.disk.tier import DiskTier, TierEvent
from baton.services.worker.health import Health
from baton.services.worker.job import Job
from baton.services.worker.network import Network
from baton.services.worker.profiler import Profiler
from baton.services.worker.ranks.group import RankGroup
from baton.services.worker.transfer.borrow import Borrow
from baton.services.worker.transfer.hand_over import HandOver
from baton.services.worker.transfer.local import LocalKv
from baton.services.worker.transfer.media import MediaFetcher
from baton.services.worker.transfer.pull import Pulls
from baton.services.worker.transfer.push import Push, PushStats
from baton.services.worker.weights.control import WeightsControl

# How often deadlines are checked and the load is updated: while steps run, while jobs wait but
# none can run, and with no jobs.
_TICK_SECONDS, _WAITING_SECONDS, _IDLE_SECONDS = 0.02, 0.25, 1.0


class Prepared:
    """Wakes the loop: a grammar or an adapter is ready, or another replica calls for a step."""


@dataclass(frozen=True)
class AdminJobDone:
    ended: Ended


# These come from clients, from the sources of pulls, from the ranks, and from helper threads.
InboxItem = EngineMessage | Output | Ended | Event | TierEvent | Prepared | AdminJobDone


class Worker:
    """Turns clients' jobs into sequences and transfers, and reports their outputs."""

    def __init__(
        self,
        health: Health,
        engine: Engine,
        ranks: RankGroup,
        network: Network,
        inbox: SimpleQueue[InboxItem],
        *,
        profiler: Profiler,
        max_waiting: int,
        peer_timeout: float,
        when_idle: Callable[[], None] | None = None,
        disk_folder: Folder | None = None,
    ) -> None:
        self._engine, self._ranks, self._network, self._inbox = engine, ranks, network, inbox
        layout = tuple(shard.layout for shard in engine.model.runner.rank.cache.shards)
        self._kv = LocalKv(
            engine.cache, ranks.endpoints, engine.model.fingerprint, layout, self._execute_on_ranks
        )
        self._pulls = Pulls(self._kv, engine.queues, network, peer_timeout)
        self._disk: DiskTier | None = None
        if disk_folder:
            disk_folder.publish = network.publish_disk
            self._disk = DiskTier(self._kv, engine, disk_folder, inbox.put, peer_timeout)
        self._media: MediaFetcher | None = None
        if engine.media and (towers := engine.model.runner.towers):
            pools = Destination(ranks.media_endpoints, 0, towers.fingerprint, (towers.layout,))
            self._media = MediaFetcher(engine.media, network.ask, pools, ranks.execute)
        self._push_stats, self._peer_timeout = PushStats(), peer_timeout
        self._health, self._max_waiting = health, max_waiting
        self._profiler, self._when_idle = profiler, when_idle
        self._jobs: dict[int, Job] = {}
        self._arrival_times: dict[int, float] = {}  # of the jobs that are still in the inbox
        self._report, self._last_unblocked = Report(), time.monotonic()
        self._dropped_frames = 0
        self._weights = WeightsControl(self, engine)
        health.weights = self._weights.status
        self._tick()

    def submit(self, message: EngineMessage) -> None:
        """Queues a client's message. The network thread calls this."""
        if isinstance(message, Generate):  # time in the inbox counts as queueing
            self._arrival_times[message.job] = time.monotonic()
        self._inbox.put(message)

    def run(self) -> None:
        """Serves until the worker has drained."""
        while not self._health.drained:
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            self._flush()
            outputs = self._engine.step()
            if self._media:
                self._media.ask_for_new()
            for seq in self._engine.queues.running:
                # Not before a step is launched: a draft model fills its part of a cached prefix
                # in the prompt's first step.
                if seq.hands_over and seq.num_in_flight_tokens:
                    push = self._jobs[seq.job].push
                    assert push is not None
                    push.send(seq.block_table, seq.num_computed_tokens + seq.num_in_flight_tokens)
            self._emit(outputs or [])
            while self._engine.failures:
                failed, why = self._engine.failures.popitem()
                if job := self._jobs.get(failed):
                    self._end(job, "invalid", why)
            self._flush()
            if outputs is None and self._when_idle:
                self._when_idle()
            has_more_to_write = self._disk and self._disk.advance()
            if outputs is None and not has_more_to_write:
                self._wait_for_work()
            elif time.monotonic() - self._health.updated > _TICK_SECONDS:
                self._tick()

    def run_on_ranks(self, job: WeightsJob) -> None:
        self._flush()
        with self._health.loading():
            self._ranks.execute(job)

    def end_jobs(self, error: ErrorKind) -> None:
        for job in [job for job in self._jobs.values() if not job.ending]:
            self._end(job, error if job.names_weights else "lost", "the worker is paused")

    def send(self, message: Output | Ended) -> None:
        self._flush()
        is_output = isinstance(message, Output)
        self._network.report(Report([message]) if is_output else Report(ended=[message]))  # type: ignore[list-item]

    def announce(self, status: WeightsStatus) -> None:
        self._flush()
        self._health.weights, self._kv.fingerprint = status, status.fingerprint
        if self._media:
            self._media.note_tower(status.tower)
        self._network.announce(status)

    def _execute_on_ranks(self, command: TransferCommand | DiskCommand) -> None:
        self._engine.move_blocks()
        self._ranks.execute(command)

    def _emit(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (job := self._jobs.get(output.job)) is None:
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
                    self._end(job)

    def _end(self, job: Job, error: ErrorKind | None = None, message: str = "") -> None:
        job.open_choices.clear()
        job.ending = Ended(job.id, error, message, intact=job.pull.intact if job.pull else None)
        if job.pull:
            job.pull.close()
        self._engine.cancel(job.id, keep=job.open_choices)
        self._retire(job)

    def _handle(self, item: InboxItem) -> None:
        match item:
            case Generate() | Lend():
                arrived = self._arrival_times.pop(item.job, time.monotonic())
                if refusal := self._weights.refusal(item):
                    self._report.ended.append(refusal)
                    return
                try:
                    self._accept(item, arrived) if isinstance(item, Generate) else self._lend(item)
                except ValueError as error:
                    self._report.ended.append(Ended(item.job, "invalid", str(error)))
            case WeightsJob():
                self._weights.handle(item)
            case RankDone():
                self._weights.on_done(item)
            case AdminJob():
                if self._disk and item.command == "reset-prefix-cache":
                    self._disk.clear()
                run_admin_job(
                    item, self._engine, self._profiler, lambda e: self._inbox.put(AdminJobDone(e))
                )
            case AdminJobDone():
                self._report.ended.append(item.ended)
            case Cancel() if job := self._jobs.get(item.job):
                job.open_choices -= job.open_choices if item.choice is None else {item.choice}
                if not job.open_choices:
                    self._end(job, "lost" if item.choice is None else None, "it was cancelled")
                self._engine.cancel(job.id, keep=job.open_choices)
            case Cancel():
                self._weights.on_cancel(item.job)
            case Recall() if (job := self._jobs.get(item.job)) and job.pull and not job.pull.begun:
                self._end(job, "recalled")
            case Output() | Ended():
                self._pulls.on_reply(item)
            case Provide() if self._media:
                self._media.on_provide(item)
            case Arrived() if self._media and is_media_transfer(item.job):
                self._engine.queues.changed |= self._media.on_arrived(item)
            case Released() if self._media and is_media_transfer(item.job):
                self._media.on_released(item)
            case Encode():
                self._report.ended.append(Ended(item.job, "invalid", "this is no encode worker"))
            case Arrived():
                self._pulls.on_arrived(item)
            case Released():
                self._pulls.on_released(item)
            case Sent():
                self._on_sent(self._jobs[self._kv.job_of(item.job)], item)
            case Dropped():
                self._dropped_frames += 1
            case Drain():
                self._health.drain()
            case SetRole():
                self._health.set_role(item.role)
            case Mark():
                turn = Turn(split_hashes(item.hashes), item.prompt_length, item.cached_tokens)
                self._engine.conversations.mark(turn, item.owner, item.seconds)
            case _ if self._disk and isinstance(item, TierEvent):
                self._disk.handle(item)

    def _accept(self, request: Generate, arrived: float) -> None:
        if request.head_start == request.job:  # the real job for this prompt is on its way
            self._report.ended.append(Ended(request.job))
            return
        # A stream that has begun on another worker is never refused.
        refusable = not (request.admitted or request.output)
        if refusable and self._engine.num_queued >= self._max_waiting:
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
                refuse=lambda message: self._end(job, "busy", message),
            )
        elif request.prefix_from and not seq.needs_all_states:
            seq.source = job.pull = Borrow(self._pulls, seq, request.prefix_from)
        elif self._disk:
            seq.source = job.pull = self._disk.source_for(seq)
        self._jobs[job.id] = job
        self._engine.submit(seq, lambda: self._inbox.put(Prepared()))

    def _lend(self, request: Lend) -> None:
        push = self._new_push(request.job, request.destination, end := len(request.tokens))
        table, count = self._engine.find_kv(request.tokens, request.scope, request.media)
        ending = Ended(request.job, sent_tokens=count)
        job = self._jobs[request.job] = Job(request.job, set(), push=push, ending=ending)
        if count == end or not self._kv.cache.is_all_or_nothing(request.destination.start, end):
            push.send(table, count)
        self._retire(job)

    def _new_push(self, job: int, destination: Destination, end: int) -> Push:
        return Push(self._kv, self._push_stats, job, destination, end)

    def _on_sent(self, job: Job, sent: Sent) -> None:
        assert job.push is not None
        job.push.on_sent(sent)
        if sent.error:
            self._end(job, "lost", sent.error)
        else:
            self._retire(job)

    def _retire(self, job: Job) -> None:
        """Reports an ended job and forgets it, unless its KV is still being sent."""
        if job.ending and not (job.push and job.push.sending):
            self._report.ended.append(job.ending)
            del self._jobs[job.id]

    def _flush(self) -> None:
        if self._report.outputs or self._report.ended:
            self._network.report(self._report)
            self._report = Report()

    def _tick(self) -> None:
        """Checks deadlines, and publishes the cache's changes and the worker's load."""
        self._profiler.check_deadline()
        for pull in list(self._pulls.running.values()):
            if self._inbox.empty():  # else the KV may have arrived during a long step
                pull.check_deadline()
        for overdue in self._media.check_deadlines() if self._media and self._inbox.empty() else ():
            if job := self._jobs.get(overdue):
                self._end(job, "lost", "its media did not arrive")
        if self._disk and self._inbox.empty():
            self._disk.check_deadlines()
        self._refuse_overdue()
        self._end_if_blocked_by_quarantine()
        if changes := self._engine.cache.take_changes():
            self._network.publish(changes)
        load = self._engine.load()
        load.blocks_quarantined = self._pulls.num_quarantined_blocks
        load.kv_bytes_received = self._pulls.bytes_received
        load.borrowed_tokens = self._pulls.borrowed_tokens
        load.transfer_rate = self._push_stats.token_rate.value
        load.kv_routes = self._push_stats.routes
        load.media_received = self._media.items_received if self._media else 0
        load.dropped_frames = self._dropped_frames
        if self._disk:
            self._disk.report(load)
        queue = load.waiting - len(self._engine.queues.receiving)
        if adapters := self._engine.adapters:
            self._health.adapters = adapters.digests
            self._health.adapter_use = adapters.use_by(self._engine.queues)
        busy = bool(self._jobs or (self._disk and self._disk.is_busy))
        self._health.update(load, busy=busy, queue=queue)

    def _refuse_overdue(self) -> None:
        """Ends the jobs that are still queued at their deadline."""
        queues, now = self._engine.queues, time.monotonic()
        for job in [job for job in self._jobs.values() if now > (job.queue_deadline or now)]:
            # Once a prompt has gone to its source, the source enforces the deadline.
            at_source = job.queued_seq in queues.receiving and job.pull and job.pull.computes
            if not (job.ending or at_source or job.queued_seq in queues.running):
                self._end(job, "busy", "it waited too long in the queue")

    def _end_if_blocked_by_quarantine(self) -> None:
        """Ends the first queued job as "lost" if only quarantined blocks keep it from starting.

        A quarantine has no deadline, so the job is better off on another worker.
        """
        queues = self._engine.queues
        first = next(iter(queues), None)
        if first is None or not self._pulls.quarantines or queues.running or queues.receiving:
            self._last_unblocked = time.monotonic()
        elif time.monotonic() - self._last_unblocked > self._peer_timeout:
            self._end(self._jobs[first.job], "lost", "too many of its blocks are in quarantine")
            self._last_unblocked = time.monotonic()

    def _wait_for_work(self) -> None:
        self._tick()
        self._weights.advance(not (self._jobs or (self._disk and self._disk.uses_pool)))
        if not self._health.drained:
            seconds = _WAITING_SECONDS if self._jobs else _IDLE_SECONDS
            try:
                item = self._inbox.get(
                    timeout=_TICK_SECONDS if self._weights.is_waiting else seconds
                )
            except Empty:
                return
            self._handle(item)
