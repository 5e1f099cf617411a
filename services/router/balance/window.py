"""Turns the last seconds' traffic and the workers' statuses into what the balancer judges."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from msgspec import structs

from baton.proto.control import Load, Rates, Role
from baton.services.router.balance.forecast import Workload
from baton.services.router.balance.traffic import Tally

# The window is the shortest time in this range that has so many requests, or bursts of them.
LEAST_SECONDS, MOST_SECONDS, REQUESTS = 3.0, 30.0, 64
BURST_TICKS = 30  # over which the size of a burst is averaged
# A window starts anew once prompts have been so many times heavier or lighter for so many requests.
SHIFT, SHIFT_REQUESTS = 3.0, 16
LONGER = 2.0  # prompts that are so many times longer are other work, not more of the same
CATCH_UP_SECONDS = 10.0  # a queue counts as load that is to be served within this time
MOST_BEHIND = 2.0  # but as no more than so many times the prompts that arrive
FORGET_SECONDS = 900.0  # the time scale on which earlier loads stop counting
LIKE_LOADS = 1.4  # the ratio within which two loads count as alike
FALLEN = 2.0  # prompts are expected back if they were lately so many times as heavy
LAG_SECONDS = 10.0  # after a rise, for which the window may still show less than is coming
PRESSING = 0.4  # the share of the first token's objective at which a queue leaves no slack
FAILING = 0.25  # the share of misses at which a layout counts as failing


class WorkerState(NamedTuple):
    """A worker whose role may change."""

    id: str
    role: Role
    load: Load
    block_size: int
    queue: int = 0  # see `Status`


class Observation(NamedTuple):
    load: Workload  # as it was counted
    demand: Workload  # with what the fleet has fallen behind on
    met: float  # the share of requests within the objectives
    latest_met: float  # the same for the last `REQUESTS`, which bursts make less than the window
    latest_start: float  # since when those have come
    queued_tokens: int
    rates: Rates
    transfer_rate: float
    latest_outputs: float  # a second
    slack: float  # 1 while no prompt queues, and 0 once the queue is `PRESSING`
    is_clear: bool  # False during what may be a burst of prompts, or the start of a shift
    is_rising: bool  # prompts are heavier than when the running answers began
    has_risen: bool  # they were so within `LAG_SECONDS`
    has_lengthened: bool  # within that time, the load shifted to more and longer prompts
    has_fallen: bool  # prompts are much lighter than in a window that is still remembered

    @property
    def is_queueing(self) -> bool:
        return self.slack < 1 / 2

    @property
    def is_failing(self) -> bool:
        return self.met < 1 - FAILING


class _Tick(NamedTuple):
    start: float
    end: float
    tally: Tally
    sequences: int  # that were decoding or waiting to, at its end

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 1e-9)


class Window:
    def __init__(self, ttft: float) -> None:
        """`ttft` is the objective for a first token, in seconds."""
        self._ttft = ttft
        self._ticks: deque[_Tick] = deque()
        self._end: float | None = None
        self._earlier_prompts: float | None = None
        self._most_prompts = 0.0
        self._burst = 1.0  # about how many requests come together
        self._rose = self._lengthened = -math.inf
        self.is_used = False  # until there has been a request or a running sequence

    @property
    def is_idle(self) -> bool:
        """True if no worker has had anything to do for as long as a window can be."""
        if not self._ticks or self._end is None or self._end - self._ticks[0].start < MOST_SECONDS:
            return False
        return not any(tick.tally.requests or tick.sequences for tick in self._ticks)

    def observe(
        self, now: float, tally: Tally, members: Sequence[WorkerState]
    ) -> Observation | None:
        """Takes the traffic since the last call. None while too little has been measured."""
        if not self.is_used and (tally.requests or any(each.load.running for each in members)):
            self.is_used = True
            self._ticks.clear()  # the time before the first request would make the load look light
        start, self._end = self._end, now
        if start is None:
            return None
        sequences = sum(
            each.load.running + each.queue * (each.role == "decode") for each in members
        )
        self._note_burst(tally.requests)
        self._ticks.append(_Tick(start, now, tally, sequences))
        if is_clear := self._follow_shift():  # or the old ticks are still needed to tell
            self._ticks = self._latest(now, REQUESTS * max(self._burst, 1))
        elapsed, start = now - start, self._ticks[0].start
        self._most_prompts *= math.exp(-elapsed / FORGET_SECONDS)
        recent = Tally.of(tick.tally for tick in self._ticks)
        rates = fleet_rates(members)
        if rates is None or not recent.requests or now - start < LEAST_SECONDS:
            return None

        load = Workload.of(recent, now - start)
        streamers = [each for each in members if each.role != "prefill"]
        if holders := sum(m.load.running + m.load.waiting - m.queue for m in streamers):
            held = sum(each.load.blocks_held * each.block_size for each in streamers)
            load = replace(load, held=min(held / holders, load.context))
        queued = sum(each.load.queued_tokens for each in members)
        # Outputs lag behind requests while the batches grow, or while prompts queue.
        growth = sequences / max(fmean(tick.sequences for tick in self._ticks), 1)
        lag = min(max(growth, recent.requests / max(recent.starts, 1), 1), 2)
        behind = min(queued / CATCH_UP_SECONDS / max(load.prompt_tokens, 1), MOST_BEHIND)
        demand = replace(load, requests=load.requests * (1 + behind), outputs=load.outputs * lag)
        links = [each.load.transfer_rate for each in members if each.load.transfer_rate]
        self._most_prompts = max(self._most_prompts, load.prompt_tokens)
        # The lesser of two ticks, since one may hold two of another gateway's tallies.
        outputs = min(tick.tally.outputs / tick.seconds for tick in [*self._ticks][-2:])
        latest, is_rising = self._latest(now, REQUESTS), self._follow_rise(load)
        computers = sum(each.role != "decode" for each in members)
        return Observation(
            load=load,
            demand=demand,
            met=_met(recent),
            latest_met=_met(Tally.of(tick.tally for tick in latest)),
            latest_start=latest[0].start,
            queued_tokens=queued,
            rates=rates,
            transfer_rate=fmean(links or [0]),
            latest_outputs=outputs,
            slack=max(1 - _wait(load, queued, computers) / (PRESSING * self._ttft), 0),
            is_clear=is_clear,
            is_rising=is_rising,
            has_risen=now - self._rose < LAG_SECONDS,
            has_lengthened=now - self._lengthened < LAG_SECONDS,
            has_fallen=self._most_prompts > FALLEN * load.prompt_tokens,
        )

    def _note_burst(self, requests: int) -> None:
        """Averages the index of dispersion, by pairs of ticks so that a trend does not count."""
        before = self._ticks[-1].tally.requests if self._ticks else requests
        if total := before + requests:
            self._burst += ((requests - before) ** 2 / total - self._burst) / BURST_TICKS

    def _follow_rise(self, load: Workload) -> bool:
        """True while prompts are heavier than at about the time when the running answers began."""
        tick, prompts = self._ticks[-1], load.prompt_tokens
        # A moving average over the time that an answer takes, which Little's law gives.
        earlier = prompts if self._earlier_prompts is None else self._earlier_prompts
        weight = min(tick.seconds * load.requests / max(tick.sequences, 1), 1)
        self._earlier_prompts = earlier + weight * (prompts - earlier)
        if is_rising := prompts > LIKE_LOADS * self._earlier_prompts:
            self._rose = tick.end
        return is_rising

    def _follow_shift(self) -> bool:
        """Forgets the load from before a shift, since a mean over two loads describes neither.

        False while heavier prompts have come too briefly to tell a shift from a burst.
        """
        older, latest, is_clear = list(self._ticks), deque[_Tick](), True
        while len(older) > 1 and older[-2].end - older[0].start >= LEAST_SECONDS:
            latest.appendleft(older.pop())
            if sum(tick.tally.requests for tick in latest) < SHIFT_REQUESTS:
                continue
            # Tick by tick, so that one long prompt is no shift.
            before, rates = _prompt_rate(older), [_prompt_rate([tick]) for tick in latest]
            is_heavier = min(rates) > max(SHIFT * before, _prompt_rate(latest) / SHIFT)
            if latest[-1].end - latest[0].start < LEAST_SECONDS:
                is_clear &= not is_heavier
            elif is_heavier or max(rates) < before / SHIFT:
                is_longer = _mean_prompt(latest) > LONGER * _mean_prompt(older) > 0
                self._lengthened = latest[0].start if is_heavier and is_longer else -math.inf
                self._ticks = latest
                return True
            else:
                break
        return is_clear

    def _latest(self, now: float, enough: float) -> deque[_Tick]:
        """The ticks of the shortest window that has `enough` requests."""
        ticks, requests = self._ticks.copy(), sum(tick.tally.requests for tick in self._ticks)
        while len(ticks) > 1:
            requests -= ticks[0].tally.requests
            if now - ticks[1].start < (LEAST_SECONDS if requests >= enough else MOST_SECONDS):
                break
            ticks.popleft()
        return ticks


def _met(tally: Tally) -> float:
    return max(1 - tally.misses / max(tally.requests, 1), 0)


def _wait(load: Workload, queued_tokens: int, workers: int) -> float:
    """The seconds that prompts queue for so many workers, by Little's law."""
    rate = max(load.prompt_tokens, 1)
    # Each worker is half through a prompt, which is the likelier to be a long one.
    squares = load.requests * sum(each.share * each.computed**2 for each in load.prompts)
    return max(queued_tokens - workers * squares / rate / 2, 0) / rate


def _computed(ticks: Sequence[_Tick]) -> int:
    """The prompt tokens that were not cached."""
    return sum(each.computed for tick in ticks for each in tick.tally.prompts.values())


def _prompt_rate(ticks: Sequence[_Tick]) -> float:
    return _computed(ticks) / sum(tick.seconds for tick in ticks)


def _mean_prompt(ticks: Sequence[_Tick]) -> float:
    return _computed(ticks) / max(sum(tick.tally.requests for tick in ticks), 1)


def fleet_rates(members: Sequence[WorkerState]) -> Rates | None:
    return mean_rates([(each.role, each.load.rates) for each in members if each.load.rates])


def mean_rates(measured: Sequence[tuple[str, Rates]]) -> Rates | None:
    """The rates of an average worker, given each one's role. None until both kinds are known.

    A kind of step is taken from the workers that now run it, since the others' times are stale.
    """

    def running(known: list[tuple[str, Rates]], idle_role: Role) -> list[tuple[float, ...]]:
        active = [each for each in known if each[0] != idle_role] or known
        return [*zip(*(structs.astuple(rates) for _, rates in active), strict=True)]

    decoders = [each for each in measured if any(structs.astuple(each[1])[:3])]
    prefillers = [each for each in measured if each[1].prompt_token]
    if not (decoders and prefillers):
        return None
    times = running(decoders, "prefill")[:3] + running(prefillers, "decode")[3:6]
    smallest = min((rates for _, rates in measured), key=lambda each: each.pool_tokens)
    return smallest.with_times(list(map(fmean, times)))
