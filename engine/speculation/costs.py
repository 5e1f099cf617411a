"""How long a step takes on this device: measured at start-up, and corrected by every step."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from baton.engine.speculation.proposer import CATCH_UP_TOKENS
from baton.proto.steps import Span

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]

_CORRECTION_RATE = 0.2
_SLOPE_FADE, _SLOPE_PRIOR = 0.99, 8  # the latter is the weight of the guess that a slope is 0


class Curve:
    """Seconds by size: linear between measurements, never falling, and proportional beyond them."""

    def __init__(self, seconds: dict[int, float]) -> None:
        sizes = sorted(seconds)
        # Disturbances only ever add time, so a larger size's measurement bounds a smaller one's.
        times = np.minimum.accumulate([seconds[size] for size in reversed(sizes)])[::-1]
        far = 2**20
        self._sizes = np.array([0, *sizes, far])
        self._times = np.array([0.0, *times, times[-1] * far / sizes[-1]])

    def shrink(self, size: int, factor: float) -> None:
        """Scales the times from that size on. No smaller size is left slower."""
        seconds, first = float(self(size)) * factor, np.searchsorted(self._sizes, size, "right") - 1
        self._times[first:] *= factor
        np.minimum(self._times[:first], seconds, out=self._times[:first])

    def __call__(self, sizes: ArrayLike) -> Floats:
        return np.asarray(np.interp(np.asarray(sizes), self._sizes, self._times))


class DraftSlope:
    """The seconds that one more draft adds, beyond what was measured on padding.

    Padding has no recurrent state, and all of it goes to the same experts. So this is fitted to the
    differences between consecutive steps with equally many sequences.
    """

    def __init__(self) -> None:
        self._last = 0, 0, 0.0
        self._covariance = self._variance = 0.0

    @property
    def seconds(self) -> float:
        return max(self._covariance, 0) / (self._variance + _SLOPE_PRIOR)

    def add(self, decodes: int, drafts: int, unexplained: float, most_change: float) -> None:
        """Adds a step's measurement. A change beyond `most_change` seconds is clipped as noise."""
        last_decodes, last_drafts, last_unexplained = self._last
        more = drafts - last_drafts if decodes == last_decodes else 0
        change = min(max(unexplained - last_unexplained, -most_change), most_change)
        self._covariance = _SLOPE_FADE * self._covariance + more * change
        self._variance = _SLOPE_FADE * self._variance + more * more
        self._last = decodes, drafts, unexplained


@dataclass
class StepCosts:
    forward: Curve  # of the target, by tokens, with no context
    draft_pass: Curve  # of the proposer, likewise
    draft_kv_share: float = 0  # the draft's KV, and so its attention's time, over the target's
    rest: float = 0  # mostly the target's attention, which reads the same KV with drafts as without
    slope: DraftSlope = field(default_factory=DraftSlope)

    def predict(self, tokens: int, decodes: int, depths: Ints, first_feeds: int) -> Floats:
        """The times of a step of `tokens` with no draft, with the first, the first two, and so on.

        `depths` has each draft's place in its sequence, from 0. A proposer makes one pass a depth,
        and its first pass is fed `first_feeds` tokens of each sequence.
        """
        drafts = np.arange(len(depths) + 1)
        fed = np.zeros((len(drafts), depths.max(initial=0) + 1))
        fed[drafts[1:], depths] = np.where(depths, 1, first_feeds)
        passes = self.draft_pass(fed.cumsum(axis=0)).sum(axis=1)
        attention = self.rest * (1 + self.draft_kv_share * drafts / decodes)
        return np.asarray(
            self.forward(tokens + drafts) + passes + attention + self.slope.seconds * drafts
        )

    def reading(self, tokens: Floats) -> Floats:
        """The seconds that a proposer needs to catch up by `tokens`, which it does in bulk."""
        return tokens * float(self.draft_pass(CATCH_UP_TOKENS)) / CATCH_UP_TOKENS

    def correct(self, spans: list[Span], seconds: float) -> None:
        """Corrects the estimates by the measured time of a step that had no prompt."""
        counts = [span.drafts for span in spans if span.drafts]
        fed = [sum(span.draft_lag for span in spans if span.drafts)]
        fed += [sum(count > at for count in counts) for at in range(1, max(counts, default=0))]
        tokens = len(spans) + sum(counts)
        measured = float(self.forward(tokens) + self.draft_pass(fed).sum())
        drafts, rest = sum(counts), seconds - measured
        share = self.draft_kv_share * drafts / len(spans)
        self.slope.add(len(spans), drafts, rest - self.rest * share, measured)
        rest = (rest - self.slope.seconds * drafts) / (1 + share)
        self.rest += _CORRECTION_RATE * (rest - self.rest)
        if self.rest < 0:
            # The start-up was disturbed. If only this size were corrected, drafts would look dear,
            # and would never be tried and timed again.
            factor, self.rest = 1 + self.rest / measured, 0
            self.forward.shrink(tokens, factor)
            self.draft_pass.shrink(0, factor)
