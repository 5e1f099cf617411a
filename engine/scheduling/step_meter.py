"""Learns how long a worker's steps take, from a sample of those that it serves. No tensors."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from baton.proto.control import Rates
from baton.proto.steps import Span

SAMPLE_SECONDS = 0.05  # the least time between two samples, which bounds their cost
FIT_SECONDS = 1.0
_FADE = 0.998  # at each sample of the same kind of step
_RIDGE = _LEAST_SECONDS = 1e-6
_TERMS = 6
_TRIAL_ROWS, _TRIAL_STEPS = 8, 3  # of the largest batch, and of the longest prompt
TRIAL_TOKENS = 2  # that each prompt of a trial is answered with
_MOST_TRIAL_TOKENS = 2048  # a step of so many still runs as a CUDA graph
TILE_TOKENS = 128  # a step costs as much as the next multiple of this


class StepSize(NamedTuple):
    """All that a step's time depends on."""

    decodes: int = 0
    keys: float = 0  # the contexts of the decoding sequences, added up
    prompt_tokens: int = 0
    pairs: float = 0  # of a prompt token and an earlier token

    @classmethod
    def of(cls, spans: list[Span]) -> "StepSize":
        contexts = [span.context for span in spans if not span.is_prompt]
        chunks = spans[len(contexts) :]  # prompts come last
        pairs = sum(span.count * (span.context - span.count / 2) for span in chunks)
        return cls(len(contexts), sum(contexts), sum(span.count for span in chunks), pairs)


def step_seconds(rates: Rates, size: StepSize) -> float:
    """The time that `rates` predict for a step."""
    decodes, keys, tokens, pairs = size
    seconds = rates.decode_step + rates.decode_sequence * decodes
    if tokens:  # a few prompt tokens ride along with the weights' read
        seconds = max(seconds, rates.prompt_step + rates.prompt_token * (tokens + decodes))
    return seconds + rates.decode_key * keys + rates.prompt_pair * pairs


def full_step_seconds(rates: Rates) -> float:
    """The time that `rates` predict for a step that one prompt fills."""
    tokens = rates.step_tokens
    return step_seconds(rates, StepSize(prompt_tokens=tokens, pairs=tokens * tokens / 2))


class Trials(NamedTuple):
    """The made-up requests whose steps a worker times before it serves.

    Between them they vary each term of a step's time. They are sized by the worker's usual step, so
    that they take about as long with any model.
    """

    step_tokens: int
    batches: list[list[int]]  # each has the lengths of prompts that are served together

    @classmethod
    def of(cls, usual_step: int, rows: int, context: int) -> "Trials":
        step, rows = min(usual_step, _MOST_TRIAL_TOKENS), min(rows, _TRIAL_ROWS)
        batches = [TILE_TOKENS], [step // rows] * rows, [_TRIAL_STEPS * step]
        longest = context - TRIAL_TOKENS
        return cls(
            step, [[min(each, longest) for each in batch] for batch in batches if longest > 0]
        )


class StepMeter:
    """Fits the times in `Rates` to steps, by least squares in which old steps fade."""

    def __init__(self, limits: Rates, trials: Iterable[tuple[StepSize, float]] = ()) -> None:
        """`limits` has the fields that are not times. `trials` are steps with their seconds."""
        self._rates = limits
        # The normal equations of steps without and with prompts, each with the times as its last
        # column. They fade apart, so a prefill worker remembers how it decoded.
        self._sums = np.zeros((2, _TERMS + 1, _TERMS + 1))
        self.next_sample = self._next_fit = -math.inf
        self._has_news, self._least = False, 0.0
        quickest: dict[StepSize, float] = {}  # since a first use may have loaded a kernel
        for size, seconds in trials:
            quickest[size] = min(seconds, quickest.get(size, seconds))
        for size, seconds in quickest.items():
            self.add(size, seconds, -math.inf)
        tiles = (each for size, each in quickest.items() if size.prompt_tokens >= TILE_TOKENS)
        self._least = min(tiles, default=0)

    def add(self, size: StepSize, seconds: float, now: float) -> None:
        """Takes a step as a sample. Callers skip the steps before `next_sample`."""
        decodes, keys, tokens, pairs = size
        terms = (0, 0, keys, 1, tokens + decodes, pairs) if tokens else (1, decodes, keys, 0, 0, 0)
        # Errors count relative to a step's time, or the line would ignore the short steps that
        # decide the gaps. By measured times, lucky steps would count most.
        predicted = step_seconds(self._rates, size) or seconds
        scale = max(predicted, seconds / 2, _LEAST_SECONDS)
        row, sums = np.array((*terms, seconds)) / scale, self._sums[int(tokens > 0)]
        sums *= _FADE
        sums += row[:, None] * row
        if tokens >= TILE_TOKENS:
            self._least = min(self._least, seconds)
        self._has_news, self.next_sample = True, now + SAMPLE_SECONDS

    def rates(self, now: float) -> Rates:
        """The latest fit. It is made again only if there is a new sample, and not too often."""
        if self._has_news and now >= self._next_fit:
            self._has_news, self._next_fit = False, now + FIT_SECONDS
            fitted = self._rates.with_times(_fit(self._sums.sum(axis=0)).tolist())
            self._rates = structs.replace(fitted, least_prompt_step=self._least)
        return self._rates


def _fit(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """Solves the normal equations, leaving out any term that would be negative."""
    scales, times = np.sqrt(sums.diagonal()[:-1]), np.zeros(_TERMS)
    kept = np.flatnonzero(scales)
    while len(kept):
        scale = scales[kept]
        products = sums[np.ix_(kept, kept)] / scale / scale[:, None] + _RIDGE * np.eye(len(kept))
        solved = np.linalg.solve(products, sums[kept, -1] / scale)
        if solved.min() >= 0:
            times[kept] = solved / scale
            break
        kept = np.delete(kept, solved.argmin())
    return times
