"""A simulated worker: the real queues, cache and chunking, with a clock in place of a device.

It counts decoding sequences and their contexts, and brings each one up to date only now and then.
So a step costs the simulation the same whatever its batch.
"""

import dataclasses
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from baton.engine.cache.layout import CacheLayout
from baton.engine.cache.manager import CacheManager
from baton.engine.scheduling.budget import Budget, Chunker, GapLimit
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.rate import Rate
from baton.engine.scheduling.sequence import Sequence
from baton.engine.scheduling.step_meter import TRIAL_TOKENS, StepMeter, StepSize, Trials
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.control import Load, Rates, Role
from baton.proto.directory import WorkerInfo
from baton.proto.sampling import SamplingParams
from baton.services.router.balance.window import WorkerState
from baton.services.router.costs import Candidate, full_rate
from baton.services.router.unindexed import UnindexedHolders, UnindexedPrefixes

UPDATE_STEPS = 32  # decoding sequences get their tokens and blocks after so many steps


@dataclass(frozen=True)
class WorkerModel:
    """What the simulation knows of a worker."""

    limits: Rates  # without its times
    step_seconds: Callable[[list[StepSize]], float]  # from the size of each replica's step
    context: int
    transfer_rate: float  # tokens a second
    replicas: int = 1  # that step together, each of which the router takes for a worker
    block_size: int = 16


class Listener(Protocol):
    def __call__(self, seq: Sequence, times: list[float]) -> None:
        """Is told that `seq` got tokens at these times."""


class Clock:
    """Simulated time: it runs the scheduled actions in order, without waiting."""

    def __init__(self) -> None:
        self.now = 0.0
        self.events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self.events, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        while self.events:
            self.now, _, action = heapq.heappop(self.events)
            action()


class Device:
    """The cards of the workers that step together. Usually that is one worker."""

    def __init__(self, model: WorkerModel, clock: Clock) -> None:
        self.model, self.clock = model, clock
        self.workers: list[Worker] = []
        self._stepping = False

    def wake(self) -> None:
        if self._stepping:
            return
        self._stepping = True
        sizes = [worker.plan_step() for worker in self.workers]
        if any(map(any, sizes)):
            seconds = self.model.step_seconds(sizes)
            self.clock.after(seconds, partial(self._end_step, sizes, seconds))
        else:
            self._stepping = False

    def _end_step(self, sizes: list[StepSize], seconds: float) -> None:
        for worker, size in zip(self.workers, sizes, strict=True):
            worker.end_step(size, seconds)
        self._stepping = False
        self.wake()


class Worker:
    def __init__(
        self,
        name: str,
        role: Role,
        device: Device,
        caching: bool,
        max_gap: float,
        trials: Iterable[tuple[StepSize, float]] = (),
    ) -> None:
        model, limits = device.model, device.model.limits
        self.info = WorkerInfo(
            id=name,
            role=role,
            address="",
            pid=0,
            protocol=PROTOCOL_VERSION,
            model="",
            config_digest="",
            fingerprint="",
            vocab_size=1,
            max_model_len=model.context,
            block_size=model.block_size,
        )
        blocks = limits.pool_tokens // model.block_size
        self.cache = CacheManager(CacheLayout(model.block_size), blocks, caching=caching)
        self.queues = RequestQueues(self.cache, limits.rows)
        # The load that a gateway's `WorkerView` would count for this worker.
        self.queued_tokens = self.sequences = 0
        self.pending = UnindexedPrefixes(name, UnindexedHolders())
        budget = Budget(
            tokens=limits.step_tokens,
            samples=2 * limits.rows,
            tokens_beside_decodes=limits.tokens_beside_decodes,
            attention_parity=limits.attention_parity,
        )
        self._chunker, self._meter = Chunker(self.queues, budget), StepMeter(limits, trials)
        self._max_gap = max_gap
        self._prefill_rate, self._has_sent = Rate(), False
        self._model, self._clock, self.wake = model, device.clock, device.wake
        device.workers.append(self)
        self._listeners: dict[int, Listener] = {}
        self._link_free = 0.0

        self._times: list[float] = []  # at which its steps ended
        self._chunks: list[tuple[Sequence, int]] = []  # of the step that runs
        self._prompts: set[Sequence] = set()
        self._decoding: dict[Sequence, int] = {}  # each with the first step that it has yet to read
        self._ending: dict[int, list[Sequence]] = defaultdict(list)  # by their last step
        self._keys = 0

    def set_role(self, role: Role) -> None:
        self.info = replace(self.info, role=role)
        self._chunker.turned_to_prefill = role == "prefill"

    def cached_tokens(self, chain: list[bytes]) -> int:
        return (
            self.cache.find_prefix(chain, len(chain)).length * self.cache.block_size if chain else 0
        )

    def candidate(self, chain: list[bytes]) -> Candidate:
        cached, queues = self.cached_tokens(chain), self.queues
        queued = itertools.chain(queues.to_receive, queues.waiting)
        unplaced = sum(len(seq.tokens) for seq in queued if not seq.block_table)
        return Candidate(
            info=self.info,
            on_device=cached,
            cached_tokens=cached,
            pending_tokens=self.pending.tokens_of(chain),
            queued_tokens=self.queued_tokens,
            sequences=self.sequences,
            free_tokens=self.cache.groups[0].pool.num_free * self.cache.block_size - unplaced,
            prefill_rate=self._prefill_rate.value,
            full_rate=full_rate(self._meter.rates(self._clock.now)),
            transfer_rate=self._model.transfer_rate,
        )

    def member(self) -> WorkerState:
        """The worker as its status would show it to the balancer."""
        queues = self.queues
        queued = sum(map(queues.tokens_to_compute, queues.waiting))
        load = Load(
            running=len(queues.running),
            waiting=queues.queued,
            queued_tokens=queued + sum(seq.prompt_left for seq in self._prompts),
            blocks_held=self.cache.num_held[0],
            transfer_rate=self._model.transfer_rate * self._has_sent,
            rates=self._meter.rates(self._clock.now),
        )
        role, queue = self.info.role, queues.queued - len(queues.receiving)
        assert role != "encode"
        return WorkerState(self.info.id, role, load, self.cache.block_size, queue)

    def enqueue(self, seq: Sequence, listener: Listener) -> None:
        self._listeners[seq.job] = listener
        self.queues.add(seq)

    def submit(self, seq: Sequence, listener: Listener) -> None:
        self.enqueue(seq, listener)
        self.wake()

    def send(self, tokens: int, since: float, last: int) -> float:
        """Queues a KV transfer on this worker's link, and returns the seconds until it ends.

        Its `tokens` became ready from the time `since` on, the `last` of them only now.
        """
        now, rate, self._has_sent = self._clock.now, self._model.transfer_rate, True
        self._link_free = max(max(self._link_free, since) + tokens / rate, now + last / rate)
        return self._link_free - now

    def plan_step(self) -> StepSize:
        queues, had_prompts = self.queues, bool(self._chunks)
        while queues.changed or (had_prompts and queues.waiting):
            queues.changed = had_prompts = False
            owed = len(self._decoding) + sum(seq.prompt_left for seq in self._prompts)
            admitted, copies = queues.admit(self._model.limits.step_tokens - owed)
            self.cache.release_copies(copies)
            for seq in admitted:
                queues.note_computed(seq, seq.num_computed_tokens)
                self._prompts.add(seq) if seq.prompt_left else self._start_decoding(seq)
        if not (self._prompts or self._chunks):
            return StepSize(len(self._decoding), self._keys)
        rates, decodes = self._meter.rates(self._clock.now), len(self._decoding)
        limit = GapLimit(self._max_gap, rates, decodes, self._keys)
        self._chunks = list(self._chunker.cut(decodes, limit))
        pairs = sum(n * (seq.num_computed_tokens + n / 2) for seq, n in self._chunks)
        return StepSize(len(self._decoding), self._keys, sum(n for _, n in self._chunks), pairs)

    def end_step(self, size: StepSize, seconds: float) -> None:
        now, queues = self._clock.now, self.queues
        self._times.append(now)
        self._keys += size.decodes
        if now >= self._meter.next_sample and any(size):
            self._meter.add(size, seconds, now)
        if size.prompt_tokens:
            self._prefill_rate.add(size.prompt_tokens, seconds)
        for seq, count in self._chunks:
            seq.num_computed_tokens += count
            queues.note_computed(seq, seq.num_computed_tokens)
            if not seq.prompt_left:
                self._prompts.remove(seq)
                seq.tokens.append(0)
                self._listeners[seq.job](seq, [now])
                if seq.hands_over or len(seq.tokens) == seq.limit:
                    queues.finish(seq)
                else:
                    self._start_decoding(seq)
        step = len(self._times)
        for seq in self._ending.pop(step, ()):
            if seq in self._decoding and self._last_step(seq) == step:  # or it was preempted
                self._stop_decoding(seq)
                held = seq.block_table.length * self.cache.block_size
                queues.publish(seq, min(seq.num_computed_tokens, held))
                queues.finish(seq)
        if step % UPDATE_STEPS == 0:
            self._update_decoding()

    def _last_step(self, seq: Sequence) -> int:
        return self._decoding[seq] + seq.limit - len(seq.tokens)

    def _start_decoding(self, seq: Sequence) -> None:
        self._decoding[seq] = len(self._times)
        self._keys += len(seq.tokens)
        self._ending[self._last_step(seq)].append(seq)

    def _stop_decoding(self, seq: Sequence) -> None:
        self._read_tokens(seq)
        self._keys -= len(seq.tokens)
        del self._decoding[seq]

    def _read_tokens(self, seq: Sequence) -> None:
        if times := self._times[self._decoding[seq] :]:
            self._decoding[seq] = len(self._times)
            seq.tokens += [0] * len(times)
            seq.num_computed_tokens = len(seq.tokens) - 1
            self._listeners[seq.job](seq, times)

    def _update_decoding(self) -> None:
        """Gives out the blocks of the last steps' tokens, and preempts if there are too few."""
        for seq in self._decoding:
            self._read_tokens(seq)
        while not self.cache.grow((seq.block_table, seq.reach(1)) for seq in self._decoding):
            self.queues.make_room()
            self._prompts.intersection_update(self.queues.running)
            for seq in [seq for seq in self._decoding if seq.row is None]:
                self._stop_decoding(seq)
        self.cache.take_changes()


def time_trials(model: WorkerModel) -> list[tuple[StepSize, float]]:
    """The steps that a real worker would time at its start, each with its seconds."""
    limits, steps = model.limits, list[tuple[StepSize, float]]()
    usual = min(limits.tokens_beside_decodes, limits.step_tokens)
    trials = Trials.of(usual, limits.rows, model.context)

    def timed(sizes: list[StepSize]) -> float:
        steps.append((sizes[0], model.step_seconds(sizes * model.replicas)))
        return steps[-1][1]

    limits, clock = replace(limits, step_tokens=trials.step_tokens), Clock()
    device = Device(dataclasses.replace(model, limits=limits, step_seconds=timed), clock)
    worker = Worker("", "both", device, False, math.inf)
    for batch in trials.batches:
        for job, length in enumerate(batch):
            seq = Sequence(
                job=job,
                choice=0,
                params=SamplingParams(max_tokens=TRIAL_TOKENS),
                tokens=[0] * length,
                prompt_length=length,
                stop_ids=(),
                hash_root=b"",
            )
            worker.enqueue(seq, lambda seq, times: None)
        worker.wake()
        clock.run()
    return steps
