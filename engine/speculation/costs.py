"""How long a step takes on this device: measured at start-up, and corrected by every step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from baton.proto.steps import Span

Floats = NDArray[np.float64]

_CORRECTION_RATE = 0.2


class Curve:
    """Seconds by size: straight lines between measurements, never falling, and on from the last."""

    def __init__(self, seconds: dict[int, float]) -> None:
        sizes = sorted(seconds)
        # Disturbances only ever add time, so a larger size's measurement bounds a smaller one's.
        times = np.minimum.accumulate([seconds[size] for size in reversed(sizes)])[::-1]
        far = 2**20
        self._sizes = np.array([0, *sizes, far])
        self._times = np.array([0.0, *times, times[-1] * far / sizes[-1]])

    def cap(self, size: int, seconds: float) -> None:
        """A step of this size was this quick, so any slower measurement up to it was disturbed."""
        np.minimum(self._times, seconds, out=self._times, where=self._sizes <= size)

    def __call__(self, sizes: ArrayLike) -> Floats:
        return np.asarray(np.interp(np.asarray(sizes), self._sizes, self._times))


@dataclass
class StepCosts:
    forward: Curve  # of the target, by tokens, with no context
    draft_pass: Curve  # of the proposer, by sequences
    rest: float = 0  # mostly attention, which reads the same KV with drafts as without

    def predict(self, tokens: ArrayLike, drafting: ArrayLike, depth: ArrayLike) -> Floats:
        passes: Floats = self.draft_pass(drafting) * np.asarray(depth)
        return self.forward(tokens) + passes + self.rest

    def correct(self, spans: list[Span], seconds: float) -> None:
        drafts = [span.drafts for span in spans if span.drafts]
        self.forward.cap(tokens := len(spans) + sum(drafts), seconds)
        predicted = self.predict(tokens, len(drafts), max(drafts, default=0))
        self.rest = max(self.rest + _CORRECTION_RATE * (seconds - float(predicted)), 0)
