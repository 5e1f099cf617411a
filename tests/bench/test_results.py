"""The arithmetic, on samples whose figures can be worked out by hand."""

import pytest

from baton.bench.driver import Sample
from baton.bench.results import summarize
from baton.bench.settings import Level, Objectives
from baton.client import Usage

LEVEL = Level("rate", 1)
SAMPLES = [
    # Five tokens in three events: TTFT 100, gaps 100 and 300, TPOT 100.
    Sample(10.0, 5, 10.5, [10.1, 10.2, 10.5], Usage(20, 5)),
    # One token of five: TTFT 300, and no gap.
    Sample(11.0, 5, 11.3, [11.3], Usage(30, 1)),
    # It broke off, so that none of it counts.
    Sample(11.0, 5, 12.0, [11.001, 11.002], error="cut"),
]


def test_the_figures():
    run = summarize(LEVEL, SAMPLES, Objectives())
    assert (run.completed, run.failed, run.errors, run.short) == (2, 1, {"cut": 1}, 1)
    assert (run.seconds, run.requests_per_s, run.output_tokens_per_s) == (2, 1, 3)
    assert (run.input_tokens, run.cached_tokens, run.goodput_per_s) == (50, None, None)
    assert (run.ttft_ms.p50, run.ttft_ms.p99, run.ttft_ms.max) == (200, 298, 300)
    assert (run.tpot_ms.mean, run.gap_ms.mean, run.latency_ms.mean) == (100, 200, 400)


@pytest.mark.parametrize(
    ("limits", "good"),
    [
        ({"max_ttft_ms": 1000}, 2),
        ({"max_ttft_ms": 200}, 1),
        ({"max_tpot_ms": 90}, 1),
        ({"max_tpot_ms": 110}, 2),
        ({"max_gap_ms": 290}, 1),
        ({"max_ttft_ms": 200, "max_gap_ms": 290}, 0),
    ],
)
def test_goodput_needs_every_objective(limits, good):
    assert summarize(LEVEL, SAMPLES, Objectives(**limits)).goodput_per_s == good / 2
