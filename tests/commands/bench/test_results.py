"""The arithmetic, on samples whose figures can be worked out by hand."""

from itertools import combinations

import pytest
from matplotlib.figure import Figure

from baton.bench.driver import Sample
from baton.bench.plot import draw
from baton.bench.report import print_results
from baton.bench.results import VERSION, Results, summarize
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


def results_of(*runs):
    names = dict.fromkeys(["label", "url", "model", "load"], "a")
    return Results(version=VERSION, settings={}, objectives=Objectives(), runs=list(runs), **names)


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


def test_a_long_drain_is_remarked_on(capsys):
    longer = [Sample(0.0, 1, 0.1, [0.1]), *SAMPLES]
    runs = (
        summarize(LEVEL, SAMPLES, Objectives()),
        summarize(Level("rate", 2), longer, Objectives()),
    )
    print_results(results_of(*runs))
    (remark,) = [line for line in capsys.readouterr().out.splitlines() if "last arrival" in line]
    assert remark.startswith("At rate 1: 50% of the run")


def test_the_labels_of_a_saturated_server_stay_apart(monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    server = results_of(*(summarize(Level("rate", r), SAMPLES, Objectives()) for r in (64, 128)))
    draw(tmp_path / "plot.png", [server, server])
    for axes in figures[0].axes:
        boxes = [note.get_window_extent() for note in axes.texts]
        assert len(boxes) == 4
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
