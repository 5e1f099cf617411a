"""Says which layouts a fleet could move to under one observation, and what each would gain."""

from dataclasses import replace
from operator import ge

from baton.services.router.balance.forecast import Forecast, Layout
from baton.services.router.balance.window import FAILING, Observation

# Layouts are compared at the first of these multiples of the load at which one serves this share
# of what it would at the last.
LOADS, BEARABLE = (1.0, 0.9, 0.8, 0.65, 0.5, 0.25), 0.8
MARGIN, TIE = 0.03, 0.01  # shares of requests: that splitting must gain, and that count as equal
UNKNOWN_ANSWERS_SHARE = 1 / 4  # of the workers, that still decode when prompts alone size a split


class Comparison:
    def __init__(
        self,
        seen: Observation,
        forecast: Forecast,
        current: Layout,
        least: Layout,
        errors: dict[bool, float],
    ) -> None:
        """A split has at least the workers of `least`.

        `errors` has by how much a split (True) and `both` workers (False) beat their forecasts.
        """
        workers = sum(current)
        self._seen, self._current, self._errors = seen, current, errors
        self._both = both = Layout(both=workers)
        if seen.has_lengthened:
            decode = min(int(workers * UNKNOWN_ANSWERS_SHARE), workers - least.prefill)
            least = least._replace(decode=max(least.decode, decode))
        self._least, self._demanded, self._is_swamped = least, forecast, False
        self._forecast = _bearable(forecast, workers, least)
        self._splits = self._forecast  # compares one split with another
        if seen.has_lengthened:
            # The outputs are still those of the earlier load, so only the prompts size a split.
            prompts = replace(forecast, load=replace(seen.demand, outputs=0))
            prompts = _bearable(prompts, workers, least)
            # `both` workers that cannot serve even those gain nothing by waiting.
            if current == both and seen.is_queueing and prompts.share(both) < 1 - FAILING:
                self._is_swamped, self._forecast = True, prompts
            if current.is_split or self._is_swamped:
                self._splits = prompts

    def options(self) -> list[Layout]:
        """All `both` and the best split, unless they must wait."""
        seen, current, both, least = self._seen, self._current, self._both, self._least
        if current == both and seen.is_rising and not self._is_swamped:
            # The answers from before are still running. A split that suited them together with
            # these prompts would be wrong by the time that it had paid for itself.
            return []
        split = self._splits.best_split(both.both, least)
        if split and (current.is_split or self._is_swamped):
            split = _nearest(self._splits, current, split, least)
        options = [each for each in (both, split) if each and each != current]
        if current.is_split and seen.has_risen and seen.slack and not seen.is_failing:
            # The window lags behind a rise, so it shows fewer prompts than are coming. A split
            # then keeps its prefill workers, unless it is failing.
            return [each for each in options if each.prefill > current.prefill]
        return options

    def gain(self, layout: Layout) -> float:
        """The share of requests that a move would save, beyond the margin that it needs."""
        current = self._current
        if current.is_mixed:
            return self._worth(layout) + MARGIN * bool(layout.both)
        if not current.is_split:
            return self._worth(layout) - self._worth_of_staying_unsplit() - MARGIN
        if layout.is_split:  # the two have the same error
            promise = self._splits.share(layout) - self._splits.share(current)
            return min(promise, 1 if layout.prefill > current.prefill else self._shortfall()) - TIE
        # Once prompts have fallen, the batches of a few decode workers grow until all answers miss.
        most = 1 if self._seen.has_fallen else self._shortfall()
        saved = min(self._worth(layout) - self._worth(current), most)
        # `both` workers suit any load, so they win a tie.
        promise = self._forecast.share(layout) - self._forecast.share(current)
        return saved + (TIE if promise > -TIE else -MARGIN)

    def reason(self, layout: Layout) -> str:
        """Why the fleet moves to `layout`, with the figures that decided it."""
        seen, current = self._seen, self._current
        facts = (
            f"at {seen.load.prompt_tokens:,.0f} prompt tokens and {seen.load.outputs:,.0f} outputs "
            f"a second, with {seen.queued_tokens:,} tokens queued, {seen.met:.0%} of requests met "
            f"the objectives with {current}"
        )
        if current.is_mixed:
            return f"{facts}. The fleet must be split, or all both"
        forecast, kind = self._forecast, "corrected forecast"
        old, new = self._worth(current), self._worth(layout)
        if not current.is_split:
            old = self._worth_of_staying_unsplit()
        elif layout.is_split:
            forecast, kind = self._splits, "forecast"
            old, new = forecast.share(current), forecast.share(layout)
        part = forecast.load.requests / seen.demand.requests
        demand = "demand" if forecast.load.outputs else "prompts alone"
        tie = ", which wins a tie as it suits any load" if layout.both and new < old + TIE else ""
        return (
            f"{facts}. At {part:.0%} of the {demand}, the {kind} is {old:.0%} for it, and "
            f"{new:.0%} for {layout}{tie}"
        )

    def _worth(self, layout: Layout) -> float:
        return min(max(self._forecast.share(layout) + self._errors.get(not layout.both, 0), 0), 1)

    def _worth_of_staying_unsplit(self) -> float:
        worth, forecast = self._worth(self._both), self._forecast
        if True not in self._errors:
            # When batches outgrow short steps, all answers miss at once. So until a split has been
            # tried under this load, the forecast counts even while the objectives are met.
            worth = min(worth, forecast.share(self._both))
        if self._seen.is_queueing:
            return worth
        # A queue, though, shows before it costs a request, so none is taken on trust.
        return max(worth, min(self._seen.met, forecast.unqueued_share(self._both.both)))

    def _shortfall(self) -> float:
        """The share that the split misses, or would under the load that was counted.

        It gives up a prefill worker only for that, since to get one back pauses its answers.
        """
        seen = self._seen
        # While prompts are expected back, a swell in its batches does not count.
        outputs = max(seen.load.outputs, 0 if seen.has_fallen else seen.latest_outputs)
        counted = replace(self._demanded, load=replace(seen.load, outputs=outputs))
        return 1 - min(seen.met, counted.share(self._current))


def _bearable(forecast: Forecast, workers: int, least: Layout) -> Forecast:
    """The forecast at the highest of `LOADS` that some layout can serve.

    Under overload every layout would fail alike, but the one that bears most recovers first.
    """
    goal = BEARABLE * forecast.scaled(LOADS[-1]).best_share(workers, least)
    scaled = map(forecast.scaled, LOADS)
    return next(each for each in scaled if each.best_share(workers, least) >= goal)


def _nearest(forecast: Forecast, current: Layout, best: Layout, least: Layout) -> Layout:
    """The smallest move from `current` that does as well as one to `best`.

    It disturbs fewer answers, and leaves the fleet less exposed if the load swings back.
    """
    step, goal = 1 if best.prefill > current.prefill else -1, forecast.share(best) - TIE
    between = range(current.prefill + step, best.prefill, step)
    splits = (Layout(prefill, sum(best) - prefill) for prefill in between)
    allowed = (each for each in splits if all(map(ge, each, least)))
    return next((each for each in allowed if forecast.share(each) >= goal), best)
