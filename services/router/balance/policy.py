"""Decides the workers' roles. It has no I/O and no clock, so `baton plan` runs it too.

The fleet is either split or all `both`. A layout is worth its forecast, plus the error that the
forecast has shown for that kind of layout under a like load. The fleet moves once staying has cost
more requests than moving would.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from baton.engine.scheduling.step_meter import StepSize, step_seconds
from baton.proto.control import Role
from baton.services.router.balance.comparison import Comparison
from baton.services.router.balance.forecast import NO_WORKERS, Forecast, Layout, Workload
from baton.services.router.balance.hold import SETTLE_SECONDS, Hold
from baton.services.router.balance.traffic import Tally, Targets
from baton.services.router.balance.window import (
    FAILING,
    FORGET_SECONDS,
    LIKE_LOADS,
    Observation,
    Window,
    WorkerState,
    fleet_rates,
)

TICK_SECONDS = 1.0  # between two calls of `decide`
# A change costs so many requests. While objectives are met and no prompts queue, it also costs
# those of so many seconds.
LEAST_COST, PATIENCE_SECONDS = 3.0, 4.0
SPARE_PATIENCE = 0.25  # the share of it for giving up a prefill worker that no recent load needed
ERROR_TICKS = 10  # over which the forecast's error is averaged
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
        self._window, self._hold = Window(targets.ttft), Hold()
        self._errors: dict[bool, _Error] = {}  # by whether the layout was a split
        self._calm_since = -math.inf
        # The requests that staying has cost, beyond the margin, against a split and against `both`.
        self._regrets: defaultdict[bool, float] = defaultdict(float)
        self._forecast: Forecast | None = None
        self._is_failing = False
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
        self._is_failing = seen.is_failing
        current, errors = self._hold.layout, self._correct(seen, self._forecast, now)
        comparison = Comparison(seen, self._forecast, current, self._least, errors)
        gains = {
            each: comparison.gain(each)
            for each in comparison.options()
            if each.both or self._hold.may_split(each, now)
        }
        if not gains:
            return None
        best = max(gains, key=gains.__getitem__)
        roles = _assign(members, best)
        # Answers that are under way on a new prefill worker may pause for its prompts.
        paused = sum(each.load.running for each in members if roles.get(each.id) == "prefill")
        cost = self._cost(seen, best, paused)
        for each, gain in gains.items():
            regret = self._regrets[each.is_split] + gain * tally.requests
            self._regrets[each.is_split] = min(max(regret, 0), 2 * cost)
        has_paid = self._regrets[best.is_split] > cost and gains[best] > 0
        if (has_paid or current.is_mixed) and seen.is_clear and self._hold.may_change(now):
            return Change(best, roles, comparison.reason(best))
        return None

    def workers_needed(self) -> int:
        """The fewest workers that would serve the latest load, in their best layout."""
        count, least = sum(self._hold.layout), max(self._least.prefill, self._least.decode, 1)
        if (forecast := self._forecast) is None:
            return least if self._window.is_idle else max(count, least)
        if self._is_failing:  # whatever the forecast says
            least = max(count, least)
        forecast = forecast.scaled(HEADROOM)
        counts = range(least, max(MOST_GROWTH * count, least) + 1)
        goal = ENOUGH * forecast.best_share(counts[-1])
        if goal < 0.01:  # more workers would not help
            return max(count, least)
        return counts[bisect_left(counts[:-1], True, key=lambda n: forecast.best_share(n) >= goal)]

    def _cost(self, seen: Observation, layout: Layout, paused: int) -> float:
        """The requests that staying must have cost before the fleet moves to `layout`."""
        current, patience = self._hold.layout, PATIENCE_SECONDS
        if layout.is_split and layout.prefill < current.prefill and not seen.has_fallen:
            patience *= SPARE_PATIENCE
        at_stake = seen.slack * max(1 - (1 - seen.met) / FAILING, 0)
        return LEAST_COST + at_stake * (paused / 2 + patience * seen.load.requests)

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

    def _correct(self, seen: Observation, forecast: Forecast, now: float) -> dict[bool, float]:
        """Notes the forecast's error, and returns those that hold for this load."""
        layout, backlog = self._hold.layout, seen.queued_tokens * seen.rates.prompt_token
        if backlog >= (layout.prefill + layout.both) * self._targets.ttft / 2:
            # Requests that wait behind a backlog say nothing about a layout, and the one with the
            # best forecast clears it first.
            self._calm_since = now
            return {}
        is_settled = seen.latest_start > max(self._hold.since, self._calm_since) + SETTLE_SECONDS
        if is_settled and not layout.is_mixed:
            known = self._errors.get(layout.is_split)
            if known is None or not known.applies(seen.load, now):
                known = self._errors[layout.is_split] = _Error(seen.load, now)
            known.noted = now
            known.shares.append(seen.latest_met - forecast.share(layout))
        return {
            kind: fmean(known.shares)
            for kind, known in self._errors.items()
            if len(known.shares) >= ERROR_TICKS / 2 and known.applies(seen.load, now)
        }


def _assign(members: Sequence[WorkerState], layout: Layout) -> dict[str, Role]:
    """The changes that give `layout`. New prefill workers are those with the fewest answers."""
    ranked = sorted(members, key=lambda m: (m.role != "prefill", m.load.running, m.id))
    roles: list[Role] = ["prefill" if n < layout.prefill else "decode" for n in range(len(ranked))]
    roles = ["both"] * layout.both if layout.both else roles
    return {m.id: role for m, role in zip(ranked, roles, strict=True) if role != m.role}
