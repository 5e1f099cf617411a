"""Replays a trace through the real routing policy, the real balancer and simulated workers."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from baton.bench.driver import Sample
from baton.bench.files import TRACE_BLOCK_TOKENS, TracedRequest
from baton.client import Usage
from baton.engine.scheduling.sequence import Sequence
from baton.plan.worker import Clock, Device, Worker, WorkerModel, time_trials
from baton.proto.control import Role
from baton.proto.hashing import HASH_TOKENS, chain_hashes
from baton.proto.sampling import SamplingParams
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.policy import TICK_SECONDS, Balancer, Change
from baton.services.router.balance.traffic import Tally, Targets, Traffic
from baton.services.router.costs import HAND_OVER_SECONDS, Demand
from baton.services.router.policy import Policy

STATUS_SECONDS = 0.25  # until a gateway learns of a worker's new role
_NO_TARGETS = Targets(math.inf, math.inf)


def roles_of(layout: Layout) -> list[Role]:
    names: tuple[Role, ...] = ("prefill", "decode", "both")
    return [role for role, count in zip(names, layout, strict=True) for _ in range(count)]


class Simulation:
    """A fleet that serves one trace. Every request must fit the model's context."""

    def __init__(
        self,
        model: WorkerModel,
        roles: Iterable[Role],
        targets: Targets = _NO_TARGETS,
        *,
        balances: bool = False,
        policy: Policy | None = None,
    ) -> None:
        self.model, self._roles, self.policy = model, roles, policy or Policy()
        self._max_gap = targets.gap
        self.clock, self.traffic = Clock(), Traffic(targets)
        self.balancer = Balancer(targets) if balances else None
        self.workers: dict[str, Worker] = {}
        self.samples: list[Sample] = []
        self.changes: list[tuple[float, Change]] = []  # each with its time
        self.misses = 0  # the requests that have broken `targets` so far
        self._token_of: dict[object, int] = {}  # each block of the trace repeats a token of its own

    def run(
        self, trace: list[TracedRequest], speed: float = 1, most_misses: float = math.inf
    ) -> list[Sample]:
        """Returns each request's timings. It stops early once `misses` exceeds `most_misses`."""
        self._shares = any(request.hash_ids for request in trace)
        trials = time_trials(self.model)
        for role in self._roles:
            device = Device(self.model, self.clock)
            for _ in range(self.model.replicas):
                name = str(len(self.workers))
                self.workers[name] = Worker(name, role, device, self._shares, self._max_gap, trials)
        # The fleet is up for one tick before the first request, which comes at 0.
        self.clock.now = -TICK_SECONDS
        self._balance(Tally())
        self.clock.run()
        self.clock.now = 0
        self._balance(Tally())
        for job, request in enumerate(trace):
            due = (request.timestamp - trace[0].timestamp) / 1000 / speed
            self.clock.after(due, partial(self._arrive, job, request))
        self.clock.after(TICK_SECONDS, partial(self._tick, most_misses))
        self.clock.run()
        return self.samples

    def _arrive(self, job: int, request: TracedRequest) -> None:
        tokens: list[int] = []
        for block in itertools.chain(request.hash_ids, itertools.repeat(f"rest {job}")):
            if not (left := request.input_length - len(tokens)):
                break
            token = self._token_of.setdefault(block, len(self._token_of) + 1)
            tokens += [token] * min(left, TRACE_BLOCK_TOKENS)
        chain = chain_hashes(b"", tokens) if self._shares else None
        self.samples.append(_Request(job, tokens, chain, request.output_length, self).sample)

    def _tick(self, most_misses: float) -> None:
        clock, tally = self.clock, self.traffic.take(self.clock.now)
        self.misses += tally.misses
        if self.misses > most_misses:
            clock.events.clear()
        if not clock.events:
            return
        # A trace may have hours without a request.
        idle = 0 if tally.requests or tally.outputs else clock.events[0][0] - clock.now
        clock.after(max(TICK_SECONDS, idle - TICK_SECONDS), partial(self._tick, most_misses))
        self._balance(tally)

    def _balance(self, tally: Tally) -> None:
        # A status has a worker fit its rates, so a fixed layout's are taken too.
        clock, members = self.clock, [worker.member() for worker in self.workers.values()]
        if self.balancer and (change := self.balancer.decide(clock.now, tally, members)):
            self.changes.append((clock.now, change))
            for name, role in change.roles.items():
                clock.after(STATUS_SECONDS, partial(self.workers[name].set_role, role))


class _Pull:
    """The `Source` of a sequence that gets KV from another worker."""

    def __init__(
        self, worker: Worker, seq: Sequence, computes: bool, begin: Callable[["_Pull"], None]
    ) -> None:
        self.worker, self.seq, self.computes, self._begin = worker, seq, computes, begin
        self.open = True
        self.next_tokens: dict[int, int] | None = None
        seq.source = self

    def begin(self) -> None:
        self._begin(self)

    def give_up(self) -> None:
        self._end(len(self.seq.tokens) if self.next_tokens else self.seq.num_computed_tokens)

    def complete(self, arrived: int) -> None:
        if self.open:
            self._end(arrived)
            self.worker.wake()

    def _end(self, arrived: int) -> None:
        self.open = False
        self.worker.queues.stop_receiving(self.seq, arrived, self.next_tokens)


class _Request:
    """One simulated request. The constructor routes and submits it."""

    def __init__(
        self,
        job: int,
        tokens: list[int],
        chain: list[bytes] | None,
        new_tokens: int,
        fleet: Simulation,
    ) -> None:
        """`chain` is None if no two requests share a prefix, which spares all hashing."""
        self._job, self._tokens, self._clock = job, tokens, fleet.clock
        self._params = SamplingParams(max_tokens=max(new_tokens, 1))
        self._chain, self._chunk_tokens = chain or [], fleet.model.limits.step_tokens
        self._hashes = (
            [b""] * ((len(tokens) + new_tokens) // HASH_TOKENS) if chain is None else chain
        )
        self.sample = Sample(sent=fleet.clock.now, asked_tokens=self._params.max_tokens)

        demand, workers = (
            Demand(tokens=len(tokens), new_tokens=self._params.max_tokens),
            fleet.workers,
        )
        route = fleet.policy.choose(demand, [w.candidate(self._chain) for w in workers.values()])
        assert route is not None
        fleet.policy.note(route)
        self._watch = fleet.traffic.arrive(len(tokens), route.computed_tokens, fleet.clock.now)
        self._worker, self._source = workers[route.worker], workers[route.source or route.worker]
        self._lender = workers[route.lender] if route.lender else None
        self._queued_tokens = route.computed_tokens
        self._worker.sequences += 1
        self._source.queued_tokens += route.computed_tokens
        self._source.pending.add(self._chain)

        seq = self._sequence()
        if route.source:
            _Pull(self._worker, seq, True, self._ask_source)
        elif self._lender:
            _Pull(self._worker, seq, False, self._borrow)
        self._worker.submit(seq, self._receive)

    def _sequence(self, hands_over: bool = False) -> Sequence:
        return Sequence(
            job=self._job,
            choice=0,
            params=self._params,
            tokens=self._tokens.copy(),
            prompt_length=len(self._tokens),
            stop_ids=(),
            hash_root=b"",
            hashes=self._hashes.copy(),
            hands_over=hands_over,
            queue_order=self._clock.now,
        )

    def _borrow(self, pull: _Pull) -> None:
        assert self._lender is not None
        start = pull.seq.num_computed_tokens
        end = max(min(self._lender.cached_tokens(self._chain), len(self._tokens) - 1), start)
        seconds = self._lender.send(end - start, self._clock.now, 0)
        pull.seq.cached_tokens = end
        self._clock.after(HAND_OVER_SECONDS + seconds, partial(pull.complete, end))

    def _ask_source(self, pull: _Pull) -> None:
        seq, since = self._sequence(hands_over=True), self._clock.now
        if self._lender:
            _Pull(self._source, seq, False, self._borrow)

        def computed(seq: Sequence, times: list[float]) -> None:
            if not pull.open:
                return
            self._receive(seq, times)
            pull.next_tokens = {0: 0}
            missing = len(self._tokens) - pull.seq.num_computed_tokens
            # All but the last chunk travelled while later ones were computed.
            seconds = self._source.send(missing, since, min(missing, self._chunk_tokens))
            self._clock.after(seconds, partial(pull.complete, len(self._tokens)))

        self._clock.after(HAND_OVER_SECONDS, partial(self._source.submit, seq, computed))

    def _receive(self, seq: Sequence, times: list[float]) -> None:
        sample = self.sample
        if not sample.arrivals:
            self._source.queued_tokens -= self._queued_tokens
            self._source.pending.remove(self._chain)
            details = {"cached_tokens": seq.cached_tokens}
            usage = {"prompt_tokens": len(self._tokens), "prompt_tokens_details": details}
            sample.usage = msgspec.convert(usage, Usage)
        sample.arrivals += times
        self._watch.note(times, len(seq.tokens))
        if len(sample.arrivals) == sample.asked_tokens:
            sample.ended = self._clock.now
            self._worker.sequences -= 1
            # Free these, since the workers' listeners keep the request alive.
            self._tokens, self._chain, self._hashes = [], [], []
