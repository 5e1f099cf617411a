"""The figures of a run, and the JSON file that holds them."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from baton.bench.driver import Sample
from baton.bench.files import read_text
from baton.bench.settings import Level, Objectives
from baton.proto.errors import SetupError

VERSION = 1


class Spread(Struct):
    """The mean and the percentiles of one latency."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Run(Struct, kw_only=True):
    """The figures of one level. Rates and latencies count completed requests; None is unknown."""

    level: Level
    seconds: float
    completed: int
    failed: int
    errors: dict[str, int]
    short: int  # completed with fewer tokens than were asked for
    uncounted: int  # completed without usage, so that each event was taken for one token
    input_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float | None
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    gap_ms: Spread | None
    latency_ms: Spread | None
    client_late_ms: float
    conversations: int | None = None
    drain_seconds: float | None = None  # from the start of the last conversation to the end
    later_ttft_ms: Spread | None = None  # from each conversation's second turn on


class _Versioned(Struct):
    version: int


class Results(_Versioned, kw_only=True):
    """The contents of a --json file. Users keep those, so a new field needs a default."""

    label: str
    url: str
    model: str
    load: str
    settings: dict[str, Any]
    objectives: Objectives
    runs: list[Run]

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self, enc_hook=str)) + b"\n")


def read_results(path: Path) -> Results:
    text = read_text(path)
    try:
        # The version is read first, since another version may have other fields.
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise SetupError(f"{path} has version {version}; this Baton reads {VERSION}")
        return msgspec.json.decode(text, type=Results)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not the --json file of a benchmark: {error}") from error


def summarize(
    level: Level, samples: Sequence[Sample], objectives: Objectives, lag: float = 0.0
) -> Run:
    """Computes a level's figures. `lag` is the worst stall of the client's loop, in seconds."""
    starts, end = [s.sent for s in samples if not s.turn], max(s.ended for s in samples)
    seconds = end - min(starts)
    done = [s for s in samples if s.error is None]
    output = sum(map(_tokens, done))
    details = [s.usage.prompt_tokens_details for s in done]
    stated = any(vars(objectives).values())
    return Run(
        level=level,
        seconds=seconds,
        completed=len(done),
        failed=len(samples) - len(done),
        errors=dict(Counter(s.error for s in samples if s.error).most_common()),
        short=sum(_tokens(s) < s.asked_tokens for s in done),
        uncounted=sum(s.usage.completion_tokens is None for s in done),
        input_tokens=_total([s.usage.prompt_tokens for s in done]),
        cached_tokens=_total([each.cached_tokens for each in details if each]),
        output_tokens=output,
        requests_per_s=len(done) / seconds,
        output_tokens_per_s=output / seconds,
        goodput_per_s=sum(_meets(s, objectives) for s in done) / seconds if stated else None,
        ttft_ms=_spread([_ttft(s) for s in done]),
        tpot_ms=_spread([_tpot(s) for s in done if _tokens(s) > 1]),
        gap_ms=_spread([gap for s in done for gap in _gaps(s)]),
        latency_ms=_spread([s.ended - s.sent for s in done]),
        client_late_ms=1000 * max(lag, *(s.late for s in samples)),
        conversations=len(starts),
        drain_seconds=end - max(starts),
        later_ttft_ms=_spread([_ttft(s) for s in done if s.turn]),
    )


def _tokens(sample: Sample) -> int:
    counted = sample.usage.completion_tokens
    return len(sample.arrivals) if counted is None else counted


def _ttft(sample: Sample) -> float:
    return sample.arrivals[0] - sample.sent


def _tpot(sample: Sample) -> float:
    # To the stream's end, not its last text: the last tokens may be special ones, which have none.
    return (sample.ended - sample.arrivals[0]) / (_tokens(sample) - 1) if _tokens(sample) > 1 else 0


def _gaps(sample: Sample) -> list[float]:
    return [later - earlier for earlier, later in pairwise(sample.arrivals)]


def _meets(sample: Sample, objectives: Objectives) -> bool:
    pairs = [
        (_ttft(sample), objectives.max_ttft_ms),
        (_tpot(sample), objectives.max_tpot_ms),
        (max(_gaps(sample), default=0), objectives.max_gap_ms),
    ]
    return all(limit is None or 1000 * seconds <= limit for seconds, limit in pairs)


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _spread(seconds: list[float]) -> Spread | None:
    if not seconds:
        return None
    values = 1000 * np.array(seconds)
    figures = [values.mean(), *np.percentile(values, [50, 90, 99, 100])]
    return Spread(*(round(float(figure), 3) for figure in figures))
