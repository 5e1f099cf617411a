"""A simulated worker: the real scheduler and block pool, with a clock in place of a device."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial

from baton.engine.cache.layout import CacheLayout
from baton.engine.cache.manager import CacheManager
from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.scheduler import ScheduledStep, Scheduler
from baton.engine.scheduling.sequence import Sequence
from baton.engine.speculation.policy import Speculator
from baton.engine.speculation.proposer import Proposer
from baton.plan import card
from baton.proto.codec import PROTOCOL_VERSION
from baton.proto.control import Output, Role
from baton.proto.directory import WorkerInfo
from baton.proto.steps import StepResult
from baton.services.router.costs import Candidate
from baton.services.router.unindexed import UnindexedHolders, UnindexedPrefixes


class Clock:
    """Simulated time: it runs the scheduled actions in order, without waiting."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self) -> None:
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


class Worker:
    """One simulated card. Its steps take the times that `card.step_seconds` predicts."""

    def __init__(self, name: str, role: Role, clock: Clock, transfer_rate: float) -> None:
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
            max_model_len=card.CONTEXT,
            block_size=card.BLOCK_SIZE,
        )
        self.cache = CacheManager(CacheLayout(card.BLOCK_SIZE), card.BLOCKS)
        self.queues = RequestQueues(self.cache, card.ROWS)
        # The load that a gateway's `WorkerView` would count for this worker.
        self.queued_tokens = self.sequences = 0
        self.pending = UnindexedPrefixes(name, UnindexedHolders())
        self._scheduler = Scheduler(self.queues, card.BUDGET, Speculator(Proposer()))
        self._clock, self._transfer_rate = clock, transfer_rate
        self._listeners: dict[int, Callable[[Output], None]] = {}
        self._stepping = False
        self._link_free = 0.0

    def cached_tokens(self, chain: list[bytes]) -> int:
        return self.cache.find_prefix(chain, len(chain)).length * card.BLOCK_SIZE

    def candidate(self, chain: list[bytes]) -> Candidate:
        cached = self.cached_tokens(chain)
        unplaced = sum(len(seq.tokens) for seq in self.queues if not seq.block_table)
        return Candidate(
            info=self.info,
            on_device=cached,
            cached_tokens=cached,
            pending_tokens=self.pending.tokens_of(chain),
            queued_tokens=self.queued_tokens,
            sequences=self.sequences,
            free_tokens=self.cache.groups[0].pool.num_free * card.BLOCK_SIZE - unplaced,
            prefill_rate=card.PREFILL_RATE,
            transfer_rate=self._transfer_rate,
        )

    def submit(self, seq: Sequence, listener: Callable[[Output], None]) -> None:
        self._listeners[seq.job] = listener
        self.queues.add(seq)
        self.wake()

    def send(self, tokens: int, since: float, last: int) -> float:
        """Queues a KV transfer on this worker's link, and returns the seconds until it ends.

        Its `tokens` became ready from the time `since` on, the `last` of them only now.
        """
        now, rate = self._clock.now, self._transfer_rate
        self._link_free = max(max(self._link_free, since) + tokens / rate, now + last / rate)
        return self._link_free - now

    def wake(self) -> None:
        while not self._stepping:
            preemptions = self.queues.preemptions
            if step := self._scheduler.schedule():
                self._scheduler.note_launched(step)
                self._stepping, seconds = True, card.step_seconds(step.spans)
                self._clock.after(seconds, partial(self._commit, step, seconds))
            # After a preemption, scheduling may succeed.
            elif self.queues.preemptions == preemptions:
                return

    def _commit(self, step: ScheduledStep, seconds: float) -> None:
        samples = len(step.spans)
        outputs = self._scheduler.commit(step, StepResult([0] * samples, [1] * samples, seconds))
        self.cache.take_changes()
        for output in outputs:
            self._listeners[output.job](output)
        self._stepping = False
        self.wake()
