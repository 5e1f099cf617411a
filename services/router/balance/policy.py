"""Decides the workers' roles. It has no I/O and no clock, so `baton plan` runs it too.

The fleet is either split or all `both`. A layout is worth its forecast, plus the error that the
forecast has shown for that kind of layout under a like load. The fleet moves once staying has cost
more requests than moving would.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import ge
from statistics import fmean

from baton.engine.scheduling.step_meter import StepSize, step_seconds
from baton.proto.control import Role
from baton.services.router.balance.forecast import NO_WORKERS, Forecast, Layout, Workload
from baton.services.router.balance.hold import LEAST_HOLD_SECONDS, SETTLE_SECONDS, Hold
from baton.services.router.balance.traffic import Tally, Targets
from baton.services.router.balance.window import (
    FORGET_SECONDS,
    Observation,
    Window,
    WorkerState,
    fleet_rates,
)

TICK_SECONDS = 1.0  # between two calls of `decide`
# Layouts are compared at the first of these multiples of the load at which one serves this share
# of what it would at the last.
LOADS, BEARABLE = (1.0, 0.9, 0.8, 0.65, 0.5, 0.25), 0.8
MARGIN, TIE = 0.03, 0.01  # shares of requests: that splitting must gain, and that count as equal
# A change costs so many requests, and while objectives are met, those of so many seconds too.
LEAST_COST, PATIENCE_SECONDS = 3.0, 4.0
FAILING = 0.25  # the share of misses at which nothing is left of that patience
PRESSING = 0.4  # nor is any left once prompts queue for this share of the objective
SPARE_PATIENCE = 0.25  # the share of it for giving up a prefill worker that no recent load needed
FALLEN = 2.0  # prompts are expected back if they were lately so many times as heavy
ERROR_TICKS = 10  # over which the forecast's error is averaged
LIKE_LOADS = 1.4  # the ratio within which two loads count as alike
# Of the workers, that compute prompts while no load is known. A short queue of prompts breaks no
# objective, but a batch that is too large breaks all of its answers'.
OPENING_SHARE = 1 / 3
HEADROOM = 1.1  # `workers_needed` allows for so many times the load
ENOUGH = 0.95  # of the requests that any number of workers could serve in time
MOST_GROWTH = 16  # `needed` is at most so many times the workers that there are


@dataclass(frozen=True)
class Change:
    layout: Layout
    roles: dict[str, Role]  # of the workers that change, by id
    reason: str


@dataclass
class _Error:
    """By how much a kind of layout has beaten its forecast, under `load`."""

    load: Workload
    noted: float
    shares: deque[float] = field(default_factory=lambda: deque(maxlen=ERROR_TICKS))

    def applies(self, load: Workload, now: float) -> bool:
        pairs = (load.prompt_tokens, self.load.prompt_tokens), (load.outputs, self.load.outputs)
        alike = all(max(pair) <= LIKE_LOADS * min(pair) for pair in pairs)
        return alike and now - self.noted < FORGET_SECONDS


class Balancer:
    def __init__(self, targets: Targets, least: Layout = NO_WORKERS) -> None:
        """A split has at least the prefill and decode workers of `least`."""
        self._targets, self._least = targets, least
        self._window, self._hold = Window(), Hold()
        self._errors: dict[bool, _Error] = {}  # by whether the layout was a split
        self._calm_since = self._rose = -math.inf
        # The requests that staying has cost, beyond the margin, against a split and against `both`.
        self._regrets: defaultdict[bool, float] = defaultdict(float)
        self._forecast: Forecast | None = None
        self._has_opened = False  # True once it has proposed a split before any request

    def decide(self, now: float, tally: Tally, members: Sequence[WorkerState]) -> Change | None:
        """Takes all gateways' traffic since the last call. The caller may ignore the change."""
        counts = Counter(each.role for each in members)
        self._note_layout(Layout(counts["prefill"], counts["decode"], counts["both"]), now)
        self._forecast = None
        if (seen := self._window.observe(now, tally, members)) is None:
            self._regrets.clear()
            return None if self._window.is_used else self._opening(members)
        self._forecast = Forecast(seen.demand, seen.rates, self._targets, seen.transfer_rate)
        current, forecast = self._hold.layout, _bearable(self._forecast, len(members))
        both = Layout(both=len(members))
        is_split, is_mixed = current.is_split, not current.is_split and current != both
        splits, is_swamped = forecast, False  # `splits` compares one split with another
        if now - self._window.lengthened < LEAST_HOLD_SECONDS:
            # The outputs are still those of the earlier load, so only the prompts size a split.
            prompts = replace(self._forecast, load=replace(seen.demand, outputs=0))
            prompts = _bearable(prompts, len(members))
            # `both` workers that cannot serve even those gain nothing by waiting.
            is_queueing = current == both and self._slack(seen) < 1 / 2
            if is_swamped := is_queueing and prompts.share(both) < 1 - FAILING:
                forecast = prompts
            splits = prompts if is_split else forecast
        split = splits.best_split(len(members), self._least)
        if split and (is_split or is_swamped):
            split = _nearest(splits, current, split, self._least)
        # Requests that wait behind a backlog say nothing about a layout, and the one with the best
        # forecast clears it first.
        queued_seconds = seen.queued_tokens * seen.rates.prompt_token
        is_calm = queued_seconds < (current.prefill + current.both) * self._targets.ttft / 2
        self._calm_since = self._calm_since if is_calm else now
        settled = max(self._hold.since, self._calm_since) + SETTLE_SECONDS
        if not is_mixed and seen.start > settled:
            self._note_error(is_split, seen.load, seen.met - self._forecast.share(current), now)
        errors = {
            kind: fmean(known.shares)
            for kind, known in self._errors.items()
            if is_calm and len(known.shares) >= ERROR_TICKS / 2 and known.applies(seen.load, now)
        }

        # Getting a prefill worker back pauses its answers. So a split gives one up only for what
        # it misses, or would under the load that was counted. While prompts are expected back,
        # a swell in its batches does not count.
        has_fallen = seen.most_prompt_tokens > FALLEN * seen.load.prompt_tokens
        outputs = max(seen.load.outputs, 0 if has_fallen else seen.latest_outputs)
        counted = replace(self._forecast, load=replace(seen.load, outputs=outputs))
        shortfall = 1 - min(seen.met, counted.share(current) if is_split else 1)

        def worth(layout: Layout) -> float:
            return min(max(forecast.share(layout) + errors.get(not layout.both, 0), 0), 1)

        def gain(layout: Layout) -> float:
            """The share of requests that a move would save, beyond the margin that it needs."""
            if is_mixed:
                return worth(layout) + MARGIN * bool(layout.both)
            if is_split and not layout.both:  # the two have the same error
                promise = splits.share(layout) - splits.share(current)
                return min(promise, 1 if layout.prefill > current.prefill else shortfall) - TIE
            if is_split:  # `both` workers suit any load, so they win a tie
                promise = forecast.share(both) - forecast.share(current)
                saved = min(worth(both) - worth(current), shortfall)
                return saved + (TIE if promise > -TIE else -MARGIN)
            # When batches outgrow short steps, all answers miss at once. So until a split has been
            # tried under this load, the forecast counts even while the objectives are met.
            staying = worth(both) if True in errors else min(worth(both), forecast.share(both))
            return worth(layout) - staying - MARGIN

        may_split = split is not None and self._hold.may_split(split, now)
        # After a rise in prompts, the answers from before are still running. A split that suited
        # the two together would be wrong by the time that it had paid for itself.
        is_rising = seen.load.prompt_tokens > LIKE_LOADS * seen.earlier_prompt_tokens
        may_split &= current != both or is_swamped or not is_rising
        options = [each for each in (both, may_split and split) if each and each != current]
        self._rose = now if is_rising else self._rose
        if is_split and now - self._rose < LEAST_HOLD_SECONDS:
            # The window lags behind a rise, so it shows fewer prompts than are coming. A split
            # then keeps its prefill workers, unless it is failing and can become all `both`.
            is_failing = not is_calm or seen.met < 1 - FAILING
            options = [
                x for x in options if (is_failing if x.both else x.prefill > current.prefill)
            ]
        if (best := max(options, key=gain, default=None)) is None:
            return None
        roles = _assign(members, best)
        # Answers that are under way on a new prefill worker may pause for its prompts.
        paused = sum(each.load.running for each in members if roles.get(each.id) == "prefill")
        # A split's backlog grows quickly, and is no chance error of the forecast.
        patience = PATIENCE_SECONDS * (is_calm or not is_split) * self._slack(seen)
        if best.is_split and best.prefill < current.prefill and not has_fallen:
            patience *= SPARE_PATIENCE
        at_stake = max(1 - (1 - seen.met) / FAILING, 0)
        cost = LEAST_COST + at_stake * (paused / 2 + patience * seen.load.requests)
        for each in options:
            regret = self._regrets[each.is_split] + gain(each) * tally.requests
            self._regrets[each.is_split] = min(max(regret, 0), 2 * cost)
        is_worthwhile = is_mixed or (self._regrets[best.is_split] > cost and gain(best) > 0)
        if not (is_worthwhile and seen.is_clear and self._hold.may_change(now)):
            return None
        reason = (
            f"at {seen.load.prompt_tokens:,.0f} prompt tokens and {seen.load.outputs:,.0f} outputs "
            f"a second, with {seen.queued_tokens:,} tokens queued, {seen.met:.0%} of requests met "
            f"the objectives with {current}. "
        )
        if is_mixed:
            return Change(best, roles, reason + "The fleet must be split, or all both")
        part = forecast.load.requests / seen.demand.requests
        reason += f"At {part:.0%} of the demand, the corrected forecast is {worth(current):.0%}"
        return Change(best, roles, f"{reason} for it, and {worth(best):.0%} for {best}")

    def workers_needed(self) -> int:
        """The fewest workers that would serve the latest load, in their best layout."""
        count, least = sum(self._hold.layout), max(self._least.prefill, self._least.decode, 1)
        if (forecast := self._forecast) is None:
            return least if self._window.is_idle else max(count, least)
        forecast = forecast.scaled(HEADROOM)
        counts = range(least, max(MOST_GROWTH * count, least) + 1)
        goal = ENOUGH * forecast.best_share(counts[-1])
        if goal < 0.01:  # more workers would not help
            return max(count, least)
        return counts[bisect_left(counts[:-1], True, key=lambda n: forecast.best_share(n) >= goal)]

    def _slack(self, seen: Observation) -> float:
        """1 while no prompt queues, and 0 once the queue is `PRESSING`."""
        rate, layout = seen.load.prompt_tokens, self._hold.layout
        # Each worker is half through a prompt, which is the likelier to be a long one.
        squares = seen.load.requests * sum(p.share * p.computed**2 for p in seen.load.prompts)
        under_way = (layout.prefill + layout.both) * squares / max(rate, 1) / 2
        wait = max(seen.queued_tokens - under_way, 0) / max(rate, 1)  # by Little's law
        return max(1 - wait / (PRESSING * self._targets.ttft), 0)

    def _opening(self, members: Sequence[WorkerState]) -> Change | None:
        """A split for a fleet that has yet to serve, if `both` workers could not keep the gap."""
        rates, gap, least = fleet_rates(members), self._targets.gap, self._least
        count = len(members)
        prefill = min(max(round(count * OPENING_SHARE), least.prefill, 1), count - least.decode)
        layout, current = Layout(prefill, count - prefill), self._hold.layout
        if not rates or not current.both or not layout.is_split or prefill < least.prefill:
            return None
        plain, mixed = step_seconds(rates, StepSize(decodes=1)), rates.least_prompt_step
        # After a hand-over, a token waits for the rest of one step, and for its own.
        if not 2 * plain < gap < mixed:
            return None
        reason = (
            f"before any request, since a step takes {1000 * mixed:.1f} ms with the shortest "
            f"prompt and {1000 * plain:.1f} ms without, and the gap is {1000 * gap:g} ms"
        )
        self._has_opened = True
        return Change(layout, _assign(members, layout), reason)

    def _note_layout(self, layout: Layout, now: float) -> None:
        if layout == self._hold.layout:
            return
        if sum(layout) != sum(self._hold.layout):
            self._errors.clear()
        self._hold.note(layout, now, self._window.is_used, self._has_opened)
        self._regrets.clear()

    def _note_error(self, is_split: bool, load: Workload, error: float, now: float) -> None:
        known = self._errors.get(is_split)
        if known is None or not known.applies(load, now):
            known = self._errors[is_split] = _Error(load, now)
        known.noted = now
        known.shares.append(error)


def _bearable(forecast: Forecast, workers: int) -> Forecast:
    """The forecast at the highest of `LOADS` that some layout can serve.

    Under overload every layout would fail alike, but the one that bears most recovers first.
    """
    goal = BEARABLE * forecast.scaled(LOADS[-1]).best_share(workers)
    return next(each for each in map(forecast.scaled, LOADS) if each.best_share(workers) >= goal)


def _nearest(forecast: Forecast, current: Layout, best: Layout, least: Layout) -> Layout:
    """The smallest move from `current` that does as well as one to `best`.

    It disturbs fewer answers, and leaves the fleet less exposed if the load swings back.
    """
    step, goal = 1 if best.prefill > current.prefill else -1, forecast.share(best) - TIE
    between = range(current.prefill + step, best.prefill, step)
    splits = (Layout(prefill, sum(best) - prefill) for prefill in between)
    allowed = (each for each in splits if all(map(ge, each, least)))
    return next((each for each in allowed if forecast.share(each) >= goal), best)


def _assign(members: Sequence[WorkerState], layout: Layout) -> dict[str, Role]:
    """The changes that give `layout`. New prefill workers are those with the fewest answers."""
    ranked = sorted(members, key=lambda m: (m.role != "prefill", m.load.running, m.id))
    roles: list[Role] = ["prefill" if n < layout.prefill else "decode" for n in range(len(ranked))]
    roles = ["both"] * layout.both if layout.both else roles
    return {m.id: role for m, role in zip(ranked, roles, strict=True) if role != m.role}
