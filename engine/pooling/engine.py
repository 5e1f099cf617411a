"""An encoder's step loop. A job has many inputs, and a step has the inputs of many jobs."""

import time
from array import array
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from msgspec.structs import replace

from baton.engine.engine import SECONDS_A_PRIORITY
from baton.engine.pooling.runner import PendingVectors
from baton.engine.pooling.startup import LoadedEncoder
from baton.engine.preparation import Wake
from baton.engine.scheduling.rate import Rate
from baton.proto.control import Generate, Load, Output
from baton.proto.sampling import Pooling
from baton.proto.steps import PackedStep


class PackedExecutor(Protocol):
    """Runs steps on all ranks, in the order of the calls."""

    def launch(self, step: PackedStep) -> PendingVectors: ...


@dataclass(eq=False, slots=True, kw_only=True)
class Pack:
    """The inputs of one job."""

    job: int
    pooling: Pooling
    tokens: "array[int]"
    bounds: list[int]  # where each input starts in `tokens`, and where the last ends
    queue_order: float  # lower goes first: the time of arrival, shifted by the priority
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    num_launched: int = 0  # inputs
    vectors: list[bytes] = field(default_factory=list)  # those of each step that has been read

    @property
    def tokens_left(self) -> int:
        return len(self.tokens) - self.bounds[self.num_launched]


class PoolingEngine:
    """The `Engine` of an encoder, for one thread. A job has one output, with all of its vectors."""

    def __init__(self, model: LoadedEncoder, executor: PackedExecutor) -> None:
        self.model, self._executor = model, executor
        self.failures: dict[int, str] = {}  # no job fails once it is queued
        self.packs: dict[int, Pack] = {}  # by job, until they end
        self._queue: list[Pack] = []  # those with inputs to launch, in order
        # With each pack of a step: True if those were its last inputs.
        self._in_flight: deque[tuple[list[tuple[Pack, bool]], int, PendingVectors]] = deque()
        self._rate, self._computed_tokens = Rate(), 0

    def sequence_for(self, request: Generate, inputs: object = None) -> Pack:
        """Checks a request, and makes its pack. Raises ValueError if it cannot be served."""
        params, vocab_size = request.params, self.model.spec.vocab_size
        self.model.runner.heads.check(params.task)
        pooling = replace(params.pooling, lengths=params.pooling.lengths or (len(request.prompt),))
        lengths, bounds = pooling.lengths, list(accumulate(pooling.lengths, initial=0))
        if params.adapter or request.media:
            raise ValueError("an encoder takes no adapter, and no media")
        if (largest := max(request.prompt)) >= vocab_size:
            raise ValueError(f"token id {largest} is outside the vocabulary of {vocab_size}")
        if bounds[-1] != len(request.prompt) or len(pooling.first_texts) not in (0, len(lengths)):
            raise ValueError("the inputs' lengths do not fit the prompt")
        if pooling.skipped >= min(lengths):
            raise ValueError("an input has no token to pool")
        if (longest := max(lengths)) > (context := self.model.context):
            raise ValueError(f"the maximum context length is {context} tokens, not {longest}")
        order = time.monotonic() + params.priority * SECONDS_A_PRIORITY
        tokens = array("i", request.prompt)
        return Pack(
            job=request.job, pooling=pooling, tokens=tokens, bounds=bounds, queue_order=order
        )

    def submit(self, pack: Pack, wake: Wake | None = None) -> None:
        self.packs[pack.job] = pack
        insort(self._queue, pack, key=lambda each: each.queue_order)

    def cancel(self, job: int, keep: Collection[int] = ()) -> None:
        if (pack := self.packs.pop(job, None)) and pack.tokens_left:
            self._queue.remove(pack)

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    def step(self) -> list[Output] | None:
        """Launches one step, or reads one and returns its outputs. None if there is no work."""
        flying = self._in_flight
        if self._queue and (not flying or (len(flying) == 1 and not flying[0][2].ready())):
            self._launch()
            return []
        if not flying:
            return None
        members, tokens, pending = flying.popleft()
        results, seconds = pending.result()
        self._rate.add(tokens, seconds)
        self._computed_tokens += tokens
        outputs, now = [], time.monotonic()
        for (pack, is_last), vectors in zip(members, results, strict=True):
            pack.vectors.append(vectors)
            if is_last and self.packs.get(pack.job) is pack:  # or else it was cancelled
                del self.packs[pack.job]
                assert pack.started is not None
                output = Output(pack.job, 0, 0, [], "length", embedding=b"".join(pack.vectors))
                output.stages = {
                    "queue": pack.started - pack.arrived,
                    "compute": now - pack.started,
                }
                outputs.append(output)
        return outputs

    def _launch(self) -> None:
        members, parts, tokens, now = list[tuple[Pack, bool]](), [], array("i"), time.monotonic()
        for pack in self._queue:
            bounds, first = pack.bounds, pack.num_launched
            room = max(self.model.step_tokens - len(tokens), 0)
            end = max(bisect_right(bounds, bounds[first] + room) - 1, first + (not members))
            if end == first:
                break
            whole, taken = pack.pooling, slice(first, end)
            parts.append(
                replace(whole, lengths=whole.lengths[taken], first_texts=whole.first_texts[taken])
            )
            tokens += pack.tokens[bounds[first] : bounds[end]]
            pack.num_launched, pack.started = end, pack.started or now
            members.append((pack, not pack.tokens_left))
            if pack.tokens_left:
                break
        del self._queue[: sum(is_last for _, is_last in members)]
        pending = self._executor.launch(PackedStep(tokens.tobytes(), parts))
        self._in_flight.append((members, len(tokens), pending))

    def load(self) -> Load:
        waiting = sum(pack.started is None for pack in self._queue)
        return Load(
            running=len(self.packs) - waiting,
            waiting=waiting,
            queued_tokens=sum(pack.tokens_left for pack in self._queue),
            prefill_rate=self._rate.value,
            prefill_tokens=self._computed_tokens,
        )
