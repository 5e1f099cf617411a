"""Made-up traces, in which requests arrive at random and share no prefix."""

import math
import random
from collections.abc import Iterable
from typing import NamedTuple

from baton.bench.files import TracedRequest

SPREAD = 0.5  # a length lies evenly within this share of its mean


class Phase(NamedTuple):
    seconds: float
    rate: float  # requests a second
    input_tokens: int
    output_tokens: int


def longest(mean: int) -> int:
    return math.ceil(mean * (1 + SPREAD))


def make_trace(phases: Iterable[Phase], seed: int = 0) -> list[TracedRequest]:
    rng, trace, start = random.Random(seed), [], 0.0
    for phase in phases:
        now = start
        while (now := now + rng.expovariate(phase.rate)) < start + phase.seconds:
            prompt, output = (
                max(round(mean * rng.uniform(1 - SPREAD, 1 + SPREAD)), 1) for mean in phase[2:]
            )
            trace.append(TracedRequest(1000 * now, prompt, output, []))
        start += phase.seconds
    return trace
