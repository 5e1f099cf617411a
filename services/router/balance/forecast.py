"""Predicts the share of requests that a layout would serve within the objectives.

It is a queueing model over the step times that workers measure. It need only rank layouts, because
the balancer corrects it by what clients see.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from baton.engine.scheduling.budget import GapLimit, short_step
from baton.engine.scheduling.step_meter import (
    TILE_TOKENS,
    StepSize,
    full_step_seconds,
    step_seconds,
)
from baton.proto.control import Rates
from baton.services.router.balance.traffic import Tally, Targets

_BLUR = 0.06  # the relative error that a limit is taken to have, so that shares change smoothly
_MOST_BUSY = 0.995
_MOST_SPLITS = 16  # that are compared in one round of the search


class Layout(NamedTuple):
    """The number of workers in each role."""

    prefill: int = 0
    decode: int = 0
    both: int = 0

    @property
    def is_split(self) -> bool:
        return bool(self.prefill and self.decode and not self.both)

    @property
    def is_mixed(self) -> bool:
        """True if the fleet is neither split nor all `both`."""
        return not self.is_split and self.both != sum(self)

    def __str__(self) -> str:
        return " + ".join(f"{count} {role}" for role, count in self._asdict().items() if count)


NO_WORKERS = Layout()


class Prompt(NamedTuple):
    share: float  # of the requests
    computed: float
    tokens: float

    @property
    def pairs(self) -> float:
        return self.computed * (self.tokens - self.computed / 2)


@dataclass(frozen=True)
class Workload:
    requests: float  # a second
    prompts: tuple[Prompt, ...]
    outputs: float  # steps of single sequences, a second
    context: float  # of a decoding sequence, on average
    held: float  # the tokens of KV that such a sequence holds, less what it shares or has freed

    @classmethod
    def of(cls, tally: Tally, seconds: float) -> "Workload":
        """The load that `tally` counted in so many seconds. It must have a request."""
        requests, context = tally.requests, tally.keys / max(tally.outputs, 1)
        prompts = tuple(
            Prompt(each.count / requests, each.computed / each.count, each.tokens / each.count)
            for each in tally.prompts.values()
        )
        return cls(requests / seconds, prompts, tally.outputs / seconds, context, context)

    @property
    def prompt_tokens(self) -> float:
        """The prompt tokens a second that are not cached."""
        return self.requests * sum(each.share * each.computed for each in self.prompts)


@dataclass(frozen=True)
class Forecast:
    load: Workload
    rates: Rates
    targets: Targets
    transfer_rate: float = 0  # tokens a second; 0 is not yet known, and counts as instant

    def scaled(self, factor: float) -> "Forecast":
        """This forecast, for `factor` times the load."""
        load = self.load
        load = replace(load, requests=load.requests * factor, outputs=load.outputs * factor)
        return replace(self, load=load)

    def share(self, layout: Layout) -> float:
        """The share of requests within the objectives, for a split or for `both` workers alone."""
        return self._both(layout.both) if layout.both else self._split(*layout[:2])

    def unqueued_share(self, workers: int) -> float:
        """The share for so many `both` workers, if no prompt has to wait for another."""
        return self._both(workers, queues=False)

    def best_split(self, workers: int, least: Layout = NO_WORKERS) -> Layout | None:
        """The split with the highest share, or None if `least` allows none."""
        counts = range(max(least.prefill, 1), workers - max(least.decode, 1) + 1)
        while counts:
            stride = -(-len(counts) // _MOST_SPLITS)
            best = max(counts[::stride], key=lambda n: self._rank(n, workers - n))
            if stride == 1:
                return Layout(best, workers - best)
            counts = range(max(best - stride + 1, counts.start), min(best + stride, counts.stop))
        return None

    def best_share(self, workers: int, least: Layout = NO_WORKERS) -> float:
        split = self.best_split(workers, least)
        return max(self._both(workers), self.share(split) if split else 0)

    def _rank(self, prefill: int, decode: int) -> tuple[float, float]:
        """A split's sort key: its share, and then how idle its busier side is."""
        prompts = self.load.requests * self._mean([self._alone(p) for p in self.load.prompts])
        busy = max(prompts / prefill, self.load.outputs * self._sequence_seconds / decode)
        return round(self._split(prefill, decode), 3), -busy

    def _split(self, prefill: int, decode: int) -> float:
        load, rates = self.load, self.rates
        busy = load.outputs * self._sequence_seconds / decode
        if busy > _MOST_BUSY:
            return 0
        batch = _peak(load.outputs / decode * rates.decode_step / (1 - busy), decode)
        step = rates.decode_step + self._sequence_seconds * batch
        services = [self._alone(each) for each in load.prompts]
        queue, met = self._queue(services, prefill), 0.0
        for prompt, service in zip(load.prompts, services, strict=True):
            # The second token waits for the last chunk's KV, the rest of a step, and its own step.
            sending = min(prompt.tokens, rates.step_tokens) / (self.transfer_rate or math.inf)
            room = (self.targets.gap - sending) / max(step, 1e-9) - 1
            met += prompt.share * self._on_time(service, queue) * min(max(room, 0), 1)
        # A prompt holds its blocks on the decode worker while it is computed.
        coming = self._mean([p.tokens * t for p, t in zip(load.prompts, services, strict=True)])
        return met * self._fits(batch, load.requests * coming / decode)

    def _both(self, workers: int, queues: bool = True) -> float:
        load, rates = self.load, self.rates
        arrivals, outputs = load.requests / workers, load.outputs / workers
        works = [self._work(each) for each in load.prompts]
        weights = [each.computed + each.pairs / rates.attention_parity for each in load.prompts]
        batch, step, services = 0.0, 0.0, works
        for _ in range(12):  # the batch decides the steps' times, and those the batch
            tokens = short_step(rates.tokens_beside_decodes, int(batch))
            limit = GapLimit(self.targets.gap, rates, batch, batch * load.context).for_prompts(0)
            chunk = max(tokens - batch, tokens / 2)
            cuts = [max(n / chunk, work / limit, 1) for n, work in zip(weights, works, strict=True)]
            services = [n * self._beside(batch, w / n) for n, w in zip(cuts, works, strict=True)]
            steps = arrivals * self._mean(cuts)
            idle = max(1 - arrivals * self._mean(services), 0)
            plain = max(rates.decode_step + self._sequence_seconds * batch, 1e-9)
            step = 1 / (steps + idle / plain)
            batch = min(outputs * step, 2 * rates.rows)
        queue = self._queue(services, workers) if queues else _Queue(0, math.inf)
        on_time = self._mean([self._on_time(service, queue) for service in services])

        # An answer pauses for each step with a prompt that its worker takes on meanwhile.
        # Those steps shrink to fit the objective, but not below one tile of prompt tokens.
        batch, least = _peak(batch, workers), TILE_TOKENS * rates.prompt_token
        # A line that was fitted to long steps is too low for those.
        floor = rates.least_prompt_step + rates.decode_key * batch * load.context
        steps_taken = (
            max(self._beside(batch, min(work, least)), floor * (work >= least)) for work in works
        )
        risks = [1 - _within(seconds, self.targets.gap) for seconds in steps_taken]
        neighbours = arrivals * step * max(load.outputs / load.requests - 1, 0)
        return on_time * math.exp(-neighbours * self._mean(risks)) * self._fits(batch)

    @property
    def _sequence_seconds(self) -> float:
        """What one more decoding sequence adds to a step."""
        return self.rates.decode_sequence + self.rates.decode_key * self.load.context

    def _work(self, prompt: Prompt) -> float:
        """The seconds that a prompt adds to the steps which compute it."""
        return self.rates.prompt_token * prompt.computed + self.rates.prompt_pair * prompt.pairs

    def _alone(self, prompt: Prompt) -> float:
        """The seconds that a prefill worker spends on a prompt."""
        rates, tokens = self.rates, self.rates.step_tokens
        # A line that was fitted to short steps is too low for long ones.
        lacking = (
            max(rates.full_prompt_step - full_step_seconds(rates), 0) * prompt.computed / tokens
        )
        steps = math.ceil(prompt.computed / tokens)
        return self._work(prompt) + lacking + rates.prompt_step * steps

    def _beside(self, batch: float, work: float) -> float:
        """The seconds of a step with these decodes, to which prompts add `work`."""
        tokens = math.ceil(work / self.rates.prompt_token)
        size = StepSize(round(batch), batch * self.load.context, tokens)
        return step_seconds(self.rates, size)

    def _queue(self, services: list[float], workers: int) -> "_Queue":
        """Workers that share the prompts, as an M/G/k queue in Sakasegawa's approximation."""
        mean = self._mean(services)
        busy = self.load.requests * mean / workers
        if busy > _MOST_BUSY:
            return _Queue(1, math.inf)
        residual = self._mean([each * each for each in services]) / (2 * mean)
        return _Queue(busy ** (math.sqrt(2 * workers + 2) - 1), residual / workers / (1 - busy))

    def _on_time(self, service: float, queue: "_Queue") -> float:
        return _within(service, self.targets.ttft) * (
            1 - queue.exceeds(self.targets.ttft - service)
        )

    def _fits(self, batch: float, reserved: float = 0) -> float:
        rates, held = self.rates, batch * self.load.held + reserved
        return _within(held, rates.pool_tokens) * _within(batch, rates.rows)

    def _mean(self, values: list[float]) -> float:
        """The mean over requests, given one value for each kind of prompt."""
        return sum(p.share * value for p, value in zip(self.load.prompts, values, strict=True))


class _Queue(NamedTuple):
    chance: float  # that a prompt has to wait
    seconds: float  # that it then waits, on average

    def exceeds(self, seconds: float) -> float:
        """The chance that a prompt waits for longer than that."""
        return self.chance * math.exp(-seconds / self.seconds) if seconds > 0 else 1


def _peak(batch: float, workers: int) -> float:
    """A worker's batch at a busy moment. The router evens out the sequences among workers."""
    return batch + 1.5 * math.sqrt(batch / workers)


def _within(value: float, limit: float) -> float:
    """1 well below the limit, and 0 well above it."""
    return (1 + math.tanh((1 - value / max(limit, 1e-9)) / _BLUR)) / 2
