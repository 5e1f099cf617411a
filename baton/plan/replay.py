"""Replays a trace through the real routing policy and simulated workers."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from baton.bench.driver import Sample
from baton.bench.files import TRACE_BLOCK_TOKENS, TracedRequest
from baton.client import Usage
from baton.engine.scheduling.sequence import Sequence
from baton.plan import card
from baton.plan.worker import Clock, Worker
from baton.proto.control import Output, Role
from baton.proto.hashing import chain_hashes
from baton.proto.sampling import SamplingParams
from baton.services.router.costs import HAND_OVER_SECONDS, Demand
from baton.services.router.policy import Policy


def replay(
    trace: list[TracedRequest],
    roles: Iterable[Role],
    speed: float,
    link_gbps: float,
    policy: Policy | None = None,
) -> list[Sample]:
    """Simulates a fleet with these roles, and returns each request's timings.

    Every request must fit `card.CONTEXT`.
    """
    clock, routing, rate = Clock(), policy or Policy(), link_gbps * 1e9 / 8 / card.KV_BYTES_A_TOKEN
    workers = {str(n): Worker(str(n), role, clock, rate) for n, role in enumerate(roles)}
    token_of: dict[object, int] = {}  # each block of the trace repeats a token of its own
    samples = []

    def arrive(job: int, request: TracedRequest) -> None:
        tokens: list[int] = []
        for block in itertools.chain(request.hash_ids, itertools.repeat(f"rest {job}")):
            if not (left := request.input_length - len(tokens)):
                break
            tokens += [token_of.setdefault(block, len(token_of))] * min(left, TRACE_BLOCK_TOKENS)
        samples.append(_Request(job, tokens, request.output_length, clock, routing, workers).sample)

    for job, request in enumerate(trace):
        due = (request.timestamp - trace[0].timestamp) / 1000 / speed
        clock.after(due, partial(arrive, job, request))
    clock.run()
    return samples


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
        new_tokens: int,
        clock: Clock,
        policy: Policy,
        workers: dict[str, Worker],
    ) -> None:
        self._job, self._tokens, self._clock = job, tokens, clock
        self._params = SamplingParams(max_tokens=max(new_tokens, 1))
        self._chain = chain_hashes(b"", tokens)
        self.sample = Sample(sent=clock.now, asked_tokens=self._params.max_tokens)

        demand = Demand(tokens=len(tokens), new_tokens=self._params.max_tokens)
        route = policy.choose(demand, [each.candidate(self._chain) for each in workers.values()])
        assert route is not None
        policy.note(route)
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
            hashes=self._chain.copy(),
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

        def computed(output: Output) -> None:
            if not pull.open:
                return
            self._receive(output)
            pull.next_tokens = {0: 0}
            missing = len(self._tokens) - pull.seq.num_computed_tokens
            # All but the last chunk travelled while later ones were computed.
            seconds = self._source.send(missing, since, min(missing, card.BUDGET.tokens))
            self._clock.after(seconds, partial(pull.complete, len(self._tokens)))

        self._clock.after(HAND_OVER_SECONDS, partial(self._source.submit, seq, computed))

    def _receive(self, output: Output) -> None:
        sample = self.sample
        if not sample.arrivals:
            self._source.queued_tokens -= self._queued_tokens
            self._source.pending.remove(self._chain)
            details = {"cached_tokens": output.cached_tokens}
            usage = {"prompt_tokens": len(self._tokens), "prompt_tokens_details": details}
            sample.usage = msgspec.convert(usage, Usage)
        sample.arrivals.append(self._clock.now)
        if output.finish:
            sample.ended = self._clock.now
            self._worker.sequences -= 1
            # Free these, since the workers' listeners keep the request alive.
            self._tokens, self._chain = [], []
