"""The engine's thread: it takes jobs and news from one queue, and advances the engine."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from msgspec.structs import replace

from baton.engine.adapters.cache import HeldAdapter
from baton.engine.engine import Engine
from baton.engine.guidance.guide import Guide
from baton.engine.guidance.guides import Guides, needs_guide
from baton.engine.scheduling.rate import Rate
from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import (
    Cancel,
    Drain,
    Ended,
    ErrorKind,
    Generate,
    KvRoute,
    Lend,
    Operate,
    Output,
    Recall,
    Report,
    SetRole,
)
from baton.proto.ranks import Arrived, Dropped, Event, Released, Sent, TransferCommand
from baton.services.worker.admin import operate
from baton.services.worker.control import ToEngine
from baton.services.worker.head_start import HeadStart, Misses
from baton.services.worker.health import Health
from baton.services.worker.job import Job
from baton.services.worker.network import Network
from baton.services.worker.pacing import Pacer
from baton.services.worker.profiler import Profiler
from baton.services.worker.ranks.group import Ranks
from baton.services.worker.transfer.pull import Borrow, HandOver, Pull, Quarantine
from baton.services.worker.transfer.push import Push

_TICK_SECONDS = 0.02  # between two looks at deadlines and load, while there is work
_WAITING_SECONDS, _IDLE_SECONDS = 0.25, 1.0  # the same, with jobs that cannot run and with none
# A hand-over's token and its KV come within this time of each other.
_LINGER_SECONDS = 0.002
# A core that has slept for longer runs the next millisecond of Python several times slower.
_NAP_SECONDS = 20e-6
_COMPILING_THREADS = 2


@dataclass(frozen=True)
class Prepared:
    seq: Sequence
    part: Future[Guide] | Future[HeldAdapter]


@dataclass(frozen=True)
class Operated:
    ended: Ended


# From clients, from the sources of transfers, from the ranks, and from the threads that prepare.
News = ToEngine | Output | Ended | Event | Prepared | Operated


class Worker:
    def __init__(
        self,
        health: Health,
        engine: Engine,
        guides: Guides,
        ranks: Ranks,
        network: Network,
        inbox: SimpleQueue[News],
        *,
        profiler: Profiler,
        max_waiting: int,
        peer_timeout: float,
    ) -> None:
        self.engine, self.ranks, self.network, self.inbox = engine, ranks, network, inbox
        self.cache = engine.cache
        self.size, self.peer_timeout = len(ranks.endpoints), peer_timeout
        self.fingerprint = engine.model.fingerprint
        self.layout = tuple(shard.layout for shard in engine.model.runner.rank.cache.shards)
        self.pulls: dict[int, Pull] = {}  # by the id of the attempt
        self.quarantines: dict[int, Quarantine] = {}  # by that of one of its cache groups
        self.transfer_rate, self.borrowed_tokens = Rate(), 0
        self.kv_routes: dict[str, KvRoute] = {}
        self._health, self._guides, self._max_waiting = health, guides, max_waiting
        self._compiler = ThreadPoolExecutor(_COMPILING_THREADS)
        self._preparing, self._pacer = 0, Pacer()
        self._profiler = profiler
        self._on_gpu = engine.model.runner.rank.device.type == "cuda"
        self._jobs: dict[int, Job] = {}
        self._misses = Misses()
        self._arrivals: dict[int, float] = {}
        self._report, self._unblocked = Report(), time.monotonic()
        self._bytes_received = self._dropped_frames = 0
        self._tick()

    def submit(self, message: ToEngine) -> None:
        """From the network's thread."""
        if isinstance(message, Generate):  # its wait for the running step counts as queueing
            self._arrivals[message.job] = time.monotonic()
        self.inbox.put(message)

    def run(self) -> None:
        """Until it has drained."""
        while not self._health.drained:
            while not self.inbox.empty():
                self._take(self.inbox.get())
            self._flush()
            pause = self._pacer.pause
            outputs = self.engine.advance(launch=not pause)
            for seq in self.engine.queues.running:
                # A draft fills its part of a cached prefix with the prompt's first chunk.
                if seq.hands_over and seq.num_in_flight_tokens:
                    self._jobs[seq.job].send(
                        seq.block_table, seq.num_computed_tokens + seq.num_in_flight_tokens
                    )
            self.emit(outputs or [])
            while self.engine.failures:
                failed, why = self.engine.failures.popitem()
                if job := self._jobs.get(failed):
                    self.end(job, "invalid", why)
            self._flush()
            if outputs is None:
                self._idle(pause)
                continue
            if time.monotonic() - self._health.updated > _TICK_SECONDS:
                self._tick()
            if outputs and self.pulls:
                self._pace()

    def tell_ranks(self, command: TransferCommand) -> None:
        self.engine.move_blocks()
        self.ranks.tell(command)

    def emit(self, outputs: list[Output]) -> None:
        for output in outputs:
            if (job := self._jobs.get(output.job)) is None:
                continue
            job.seq = job.queue_deadline = None
            if job.head_start:
                job.head_start.outputs.append(output)
                continue
            if output.choice not in job.open:  # cancelled before it had a sequence of its own
                self._stop_closed_choices(job)
                continue
            if job.goes_on and output.finish == "length":
                output.finish = None
            self._report.outputs.append(output)
            if output.finish or job.push:
                job.open.remove(output.choice)
                if not job.open:
                    self.end(job)

    def end(self, job: Job, error: ErrorKind | None = None, message: str = "") -> None:
        job.open.clear()
        job.ending = Ended(job.id, error, message, intact=job.pull.intact if job.pull else None)
        if job.pull:
            job.pull.close()
        if job.head_start:
            job.head_start.release()
        self._stop_closed_choices(job)
        self._retire(job)

    def _take(self, news: News) -> None:
        match news:
            case Generate() | Lend():
                arrived = self._arrivals.pop(news.job, time.monotonic())
                try:
                    self._accept(news, arrived) if isinstance(news, Generate) else self._lend(news)
                except ValueError as error:
                    self._report.ended.append(Ended(news.job, "invalid", str(error)))
            case Operate():
                operate(news, self.engine, self._profiler, lambda e: self.inbox.put(Operated(e)))
            case Operated():
                self._report.ended.append(news.ended)
            case Cancel() if job := self._jobs.get(news.job):
                job.open -= job.open if news.choice is None else {news.choice}
                if not job.open:
                    self.end(job, "lost" if news.choice is None else None, "it was cancelled")
                self._stop_closed_choices(job)
            case Recall() if (job := self._jobs.get(news.job)) and job.pull and not job.pull.begun:
                self.end(job, "recalled")
            case Output() | Ended() if pull := self.pulls.get(news.job):
                pull.note_reply(news)
            case Arrived():
                self._bytes_received += news.size
                if pull := self.pulls.get(self._job_of(news)):
                    pull.note_arrival(news)
            case Released() if quarantine := self.quarantines.get(news.job):
                quarantine.update(news)
                if not quarantine.blocks:
                    del self.quarantines[news.job]
            case Sent():
                self._note_sent(self._jobs[self._job_of(news)], news)
            case Dropped():
                self._dropped_frames += 1
            case Prepared():
                self._note_prepared(news)
            case Drain():
                self._health.drain()
            case SetRole():
                self._health.set_role(news.role)

    def _job_of(self, news: Arrived | Sent) -> int:
        return news.job - news.job % len(self.cache.groups)

    def _accept(self, request: Generate, arrived: float) -> None:
        if self._settle_head_start(request):
            return
        # A stream that has begun is never refused: it is only going on from another worker.
        refusable = not (request.admitted or request.output)
        if refusable and self.engine.queues.queued + self._preparing >= self._max_waiting:
            self._report.ended.append(Ended(request.job, "busy", "its queue is full"))
            return
        job = Job(request.job, set(request.choices))
        room = self.engine.model.context - len(request.prompt)
        if request.hands_over and len(request.output) < room < request.params.max_tokens:
            job.goes_on = True  # only one token is drawn here
            request = replace(request, params=replace(request.params, max_tokens=room))
        seq = self.engine.sequence_for(request)
        seq.stage_start = arrived
        if request.max_queue_seconds is not None:
            job.seq, job.queue_deadline = seq, arrived + request.max_queue_seconds
        seq.cached_tokens = self._misses.cached_tokens(request.head_start)
        if request.destination:
            job.push = Push(self, job.id, request.destination, len(seq.tokens))
        elif request.hands_over:
            job.head_start = HeadStart(self.cache, seq)
        if request.source and not request.hands_over:
            seq.source = job.pull = HandOver(self, job, seq, request)
        elif request.prefix_from and not seq.needs_all_states:
            seq.source = job.pull = Borrow(self, seq, request.prefix_from)
        self._jobs[job.id] = job
        self._prepare(seq)

    def _prepare(self, seq: Sequence) -> None:
        """Has another thread make the next thing that it lacks, or else queues it."""
        part: Future[Guide] | Future[HeldAdapter]
        if seq.params.adapter and self.engine.adapters and not seq.adapter:
            part = self.engine.adapters.read(seq.params.adapter)
        elif needs_guide(seq.params) and not seq.guide:
            output = seq.tokens[seq.prompt_length :]
            part = self._compiler.submit(self._guides.make, seq.params, seq.stop_ids, output)
        else:
            self.engine.queues.add(seq)
            return
        self._preparing += 1
        part.add_done_callback(lambda _: self.inbox.put(Prepared(seq, part)))

    def _note_prepared(self, news: Prepared) -> None:
        self._preparing -= 1
        if (job := self._jobs.get(news.seq.job)) is None:
            return
        if error := news.part.exception():
            self.end(job, "invalid", str(error))
            return
        if isinstance(part := news.part.result(), HeldAdapter):
            news.seq.adapter = part
        else:
            news.seq.guide = part
        self._prepare(news.seq)

    def _settle_head_start(self, request: Generate) -> bool:
        """Whether that leaves nothing to do for the request."""
        if request.head_start is None or not request.hands_over:
            return False
        if request.destination is None:
            if overtaken := request.job in self._misses.overtaken:
                self._report.ended.append(Ended(request.job))
            return overtaken
        job, tokens = self._jobs.get(request.head_start), request.prompt + request.output
        if not (job and (start := job.head_start) and start.seq.tokens[: len(tokens)] == tokens):
            self._misses.overtaken.append(request.head_start)
            return False
        job.push = Push(self, request.job, request.destination, len(tokens))
        self._report.ended.append(Ended(self._jobs.pop(job.id).id))
        self._jobs[request.job], job.head_start = job, None
        job.id = start.seq.job = request.job
        job.push.send(start.block_table, start.end)
        start.release()
        self.emit([replace(output, job=job.id) for output in start.outputs])
        return True

    def _lend(self, request: Lend) -> None:
        push = Push(self, request.job, request.destination, end := len(request.tokens))
        table, count = self.engine.find_kv(request.tokens, request.scope)
        ending = Ended(request.job, sent_tokens=count)
        job = self._jobs[request.job] = Job(request.job, set(), push=push, ending=ending)
        if count == end or not self.cache.is_all_or_nothing(request.destination.start, end):
            push.send(table, count)
        self._retire(job)

    def _note_sent(self, job: Job, sent: Sent) -> None:
        assert job.push is not None
        job.push.note_sent(sent)
        if sent.error:
            self.end(job, "lost", sent.error)
        else:
            self._retire(job)

    def _retire(self, job: Job) -> None:
        if job.ending and not (job.push and job.push.sending):
            self._report.ended.append(job.ending)
            del self._jobs[job.id]

    def _stop_closed_choices(self, job: Job) -> None:
        queues = self.engine.queues
        for seq in [seq for seq in queues if seq.job == job.id]:
            if job.open.isdisjoint((seq.choice, *seq.forks)):
                queues.finish(seq)

    def _flush(self) -> None:
        if self._report.outputs or self._report.ended:
            self.network.report(self._report)
            self._report = Report()

    def _tick(self) -> None:
        self._profiler.check_deadline()
        for pull in list(self.pulls.values()):
            if self.inbox.empty():  # what it waits for may have come during a long step
                pull.check_deadline()
        for job in list(self._jobs.values()):
            if job.head_start and job.head_start.overdue and self.inbox.empty():
                self._misses.note_expired(job.id, job.head_start)
                self.end(job, "lost", "nobody fetched it")
        self._refuse_overdue()
        self._pass_on_if_blocked()
        if changes := self.cache.take_changes():
            self.network.publish(changes)
        load = self.engine.load()
        quarantined = [0] * len(self.cache.groups)
        for each in self.quarantines.values():
            quarantined[each.group] += len(each.blocks)
        load.blocks_quarantined = self.cache.num_whole_blocks(quarantined)
        load.kv_bytes_received, load.dropped_frames = self._bytes_received, self._dropped_frames
        load.transfer_rate, load.kv_routes = self.transfer_rate.value, self.kv_routes
        load.borrowed_tokens = self.borrowed_tokens
        queue = load.waiting - len(self.engine.queues.receiving)
        if adapters := self.engine.adapters:
            self._health.adapters = adapters.digests
            self._health.adapter_use = adapters.use_by(self.engine.queues)
        self._health.update(load, busy=bool(self._jobs), queue=queue)

    def _refuse_overdue(self) -> None:
        """Ends the jobs that still wait at their deadline. Computing a prompt is not waiting."""
        queues, now = self.engine.queues, time.monotonic()
        for job in [job for job in self._jobs.values() if now > (job.queue_deadline or now)]:
            # A source keeps the deadline of a prompt that it has been asked for.
            at_source = job.seq in queues.receiving and job.pull and job.pull.computes
            if not (job.ending or at_source or job.seq in queues.running):
                self.end(job, "busy", "it waited too long in the queue")

    def _pass_on_if_blocked(self) -> None:
        """A quarantine has no deadline, so a request that only lacks its blocks goes elsewhere."""
        queues = self.engine.queues
        first = next(iter(queues), None)
        if first is None or not self.quarantines or queues.running or queues.receiving:
            self._unblocked = time.monotonic()
        elif time.monotonic() - self._unblocked > self.peer_timeout:
            self.end(self._jobs[first.job], "lost", "too many of its blocks are in quarantine")
            self._unblocked = time.monotonic()

    def _pace(self) -> None:
        sources = {pull.source for pull in self.pulls.values() if pull.computes}
        if any(map(self.network.shares_card_with, sources)):
            queues = self.engine.queues
            self._pacer.note_step(
                len(queues.running), len(queues.receiving) + len(queues.to_receive)
            )

    def _idle(self, pause: float) -> None:
        """While a hand-over is awaited on a GPU, all is arranged for its first step to be soon."""
        awaits = self._on_gpu and not pause and any(pull.computes for pull in self.pulls.values())
        may_linger = awaits and time.monotonic() - self._health.updated < _WAITING_SECONDS
        if may_linger and self._wait(_LINGER_SECONDS, naps=True):
            return
        self._tick()
        if not self._health.drained:
            self.engine.anticipate()
            seconds = pause or (_WAITING_SECONDS if self._jobs else _IDLE_SECONDS)
            self._wait(seconds, naps=awaits or bool(pause))

    def _wait(self, seconds: float, naps: bool) -> bool:
        """Whether there was news. Short waits must nap: `SimpleQueue.get` waits for ever if its
        timeout is over before it has begun to wait."""
        deadline = time.monotonic() + seconds
        while naps and self.inbox.empty() and time.monotonic() < deadline:
            time.sleep(_NAP_SECONDS)
        try:
            news = self.inbox.get(block=not naps, timeout=seconds)
        except Empty:
            return False
        self._take(news)
        return True
