import json
import random

import pytest
from typer.testing import CliRunner

from baton.bench.files import TracedRequest
from baton.cli import app
from baton.plan import card
from baton.plan.replay import replay
from baton.proto.steps import Span


@pytest.mark.parametrize(
    ("rows", "count", "context", "measured_ms"),
    [(1, 1, 1024, 5.49), (64, 1, 2048, 11.58), (256, 1, 1024, 19.37), (1, 16384, 16384, 493.5)],
)
def test_step_times_fit_those_of_the_card(rows, count, context, measured_ms):
    seconds = card.step_seconds([Span(0, 0, count, context)] * rows)
    assert 1000 * seconds == pytest.approx(measured_ms, rel=0.02)


def test_a_hand_over_takes_the_links_time_and_a_prefix_is_reused():
    trace = [TracedRequest(at, 4096, 3, list(range(8))) for at in (0, 5000)]
    cold, warm = replay(trace, ["prefill", "decode"], speed=1, link_gbps=8)
    assert cold.arrivals[1] - cold.arrivals[0] == pytest.approx(4096 * 2**17 / 1e9, abs=0.01)
    assert [s.usage.prompt_tokens_details.cached_tokens for s in (cold, warm)] == [0, 4080]
    assert warm.ended - warm.sent < 0.03


@pytest.mark.parametrize("roles", [["both"] * 2, ["prefill", "prefill", "decode", "decode"]])
def test_every_request_ends_even_when_memory_is_short(monkeypatch, roles):
    monkeypatch.setattr(card, "BLOCKS", 150)
    rng = random.Random(0)
    trace = [
        TracedRequest(10 * n, rng.randint(513, 1000), rng.choice([0, 9, 300]), [rng.randrange(4)])
        for n in range(60)
    ]
    for sample in replay(trace, roles, speed=1, link_gbps=100):
        assert len(sample.arrivals) == sample.asked_tokens


def plan(tmp_path, flags, input_length=100, output_length=10):
    row = {"input_length": input_length, "output_length": output_length, "hash_ids": []}
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(row | {"timestamp": 20 * n}) + "\n" for n in range(30)))
    return CliRunner().invoke(app, ["plan", str(path), *flags.split()])


def test_the_recommendation_follows_the_workload(tmp_path):
    prompts = plan(tmp_path, "--max-ttft-ms 200", 2500, 2).stdout
    assert prompts.startswith("Simulated")
    assert "best split is --prefill 3 --decode 1" in prompts
    answers = plan(tmp_path, "--max-tpot-ms 6", 500, 200).stdout
    assert "best split is --prefill 1 --decode 3" in answers


@pytest.mark.parametrize(
    ("flags", "length", "cause"),
    [
        ("", 100, "--max-ttft-ms"),
        ("--max-gap-ms 9 --cards 1", 100, "--cards"),
        ("--max-gap-ms 9 --speed nan", 100, "--speed"),
        ("--max-gap-ms 9", 200_000, "131,072 would fit"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, flags, length, cause):
    assert cause in str(plan(tmp_path, flags, length).exception)
