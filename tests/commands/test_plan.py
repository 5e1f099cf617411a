import json
import random
import re
import shlex
from dataclasses import replace

import pytest
from msgspec import structs
from typer.testing import CliRunner

from baton.bench.files import TracedRequest
from baton.cli import app
from baton.engine import cards as host_cards
from baton.engine.scheduling.step_meter import StepSize
from baton.plan.cards import CARDS
from baton.plan.replay import Simulation
from baton.plan.roofline import Roofline
from baton.plan.shape import LLAMA_8B, read_shape
from baton.proto.steps import Span
from tests.commands.test_cli import up
from tests.support.shapes import write_config

H100 = Roofline(LLAMA_8B, CARDS["H100"])


@pytest.mark.parametrize(
    ("rows", "count", "context", "measured_ms"),
    [(1, 1, 1024, 5.49), (64, 1, 2048, 11.58), (256, 1, 1024, 19.37), (1, 16384, 16384, 493.5)],
)
def test_step_times_fit_those_of_the_card(rows, count, context, measured_ms):
    size = StepSize.of([Span(0, 0, count, context, is_prompt=count > 1)] * rows)
    assert 1000 * H100.step_seconds([size]) == pytest.approx(measured_ms, rel=0.02)


def test_the_default_model_is_what_its_config_gives(tmp_path):
    shape = read_shape(write_config(tmp_path, "Llama-3.1-8B"))
    assert replace(shape, name=LLAMA_8B.name) == LLAMA_8B


@pytest.mark.parametrize(
    ("name", "weights_gb", "sequence_bytes", "halved_by_two_ranks"),
    [
        ("Qwen3-30B-A3B", 61.1, 1000 * 48 * 2 * 4 * 128 * 2, True),
        ("gpt-oss-20b", 13.8, (1000 + 128) * 12 * 2 * 8 * 64 * 2, True),
        ("DeepSeek-V3", 1342, 1000 * 61 * (512 + 64) * 2, False),
        ("Qwen3.5-9B", 17.9, 1000 * 8 * 2 * 4 * 256 * 2 + 24 * 4 * (32 * 128**2 + 3 * 8192), True),
    ],
)
def test_memory_follows_from_a_config(
    tmp_path, name, weights_gb, sequence_bytes, halved_by_two_ranks
):
    shape = read_shape(write_config(tmp_path, name))
    one, two = (Roofline(shape, CARDS["H100"], tp) for tp in (1, 2))
    assert one.weight_bytes / 1e9 == pytest.approx(weights_gb, rel=0.01)
    assert one.sequence_bytes(1000) == sequence_bytes
    assert two.sequence_bytes(1000) == sequence_bytes / (1 + halved_by_two_ranks)


def test_a_hand_over_takes_the_links_time_and_a_prefix_is_reused():
    trace = [TracedRequest(at, 4096, 3, list(range(8))) for at in (0, 5000)]
    cold, warm = Simulation(H100.worker(4096, link_gbps=8), ["prefill", "decode"]).run(trace)
    assert cold.arrivals[1] - cold.arrivals[0] == pytest.approx(4096 * 2**17 / 1e9, abs=0.01)
    assert [s.usage.prompt_tokens_details.cached_tokens for s in (cold, warm)] == [0, 4080]
    assert warm.ended - warm.sent < 0.03


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("roles", [["both"] * 2, ["prefill", "prefill", "decode", "decode"]])
def test_every_request_ends_even_when_memory_is_short(roles, replicas):
    worker, rng = H100.worker(1000, link_gbps=100), random.Random(0)
    limits = structs.replace(worker.limits, pool_tokens=2400)
    trace = [
        TracedRequest(10 * n, rng.randint(513, 1000), rng.choice([0, 9, 700]), [rng.randrange(4)])
        for n in range(60)
    ]
    simulation = Simulation(replace(worker, limits=limits, replicas=replicas), roles)
    for sample in simulation.run(trace):
        assert len(sample.arrivals) == sample.asked_tokens
        assert sample.arrivals == sorted(set(sample.arrivals))
    assert any(each.queues.preemptions for each in simulation.workers.values())
    assert not any(each.cache.num_held[0] for each in simulation.workers.values())


def plan(flags):
    return CliRunner().invoke(app, ["plan", *flags.split()])


def plan_trace(tmp_path, flags, input_length=100, output_length=10):
    row = {"input_length": input_length, "output_length": output_length, "hash_ids": []}
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(row | {"timestamp": 20 * n}) + "\n" for n in range(30)))
    return plan(f"{path} {flags}")


def test_the_recommendation_follows_the_workload(tmp_path):
    prompts = plan_trace(tmp_path, "--max-ttft-ms 200", 2500, 2).stdout
    assert "Simulated, not measured" in prompts
    assert "best split is --prefill 3 --decode 1:" in prompts
    answers = plan_trace(tmp_path, "--max-tpot-ms 6", 500, 200).stdout
    assert "best split is --prefill 1 --decode 3:" in answers
    quick = plan_trace(tmp_path, "--max-tpot-ms 5", 500, 200).stdout
    assert "Recommended: TP 2, DP 2" in quick  # one card takes 5.4 ms to read the weights


@pytest.mark.parametrize(
    ("name", "flags", "unfit"),
    [
        ("Llama-3.1-70B", "--cards 4", ["TP 1"]),
        ("Qwen3.5-9B", "--cards 1 --card l40s", []),
        ("Qwen3-30B-A3B", "--cards 2 --card A100-40GB", ["TP 1"]),
        ("DeepSeek-V3", "--cards 8 --card H200 --quantization fp8", ["TP 1", "TP 2", "TP 4"]),
    ],
)
def test_a_config_alone_gives_a_command_that_uses_the_cards(
    tmp_path, monkeypatch, name, flags, unfit
):
    result = plan(
        f"--model {write_config(tmp_path, name)} --requests 20 --output-tokens 20 {flags}"
    )
    assert result.exit_code == 0, result.exception
    assert re.findall(r"^ *(TP \d+) +no ", result.stdout, re.MULTILINE) == unfit
    cards, words = int(flags.split()[1]), re.search("baton up (.*)", result.stdout)[1]
    monkeypatch.setattr(host_cards, "card_bytes", lambda: [80 * 10**9] * cards)
    assert sum(each.ranks for each in up(monkeypatch, *shlex.split(words)[1:])[3]) == cards


def test_the_command_has_the_gap_that_was_simulated():
    output = plan("--cards 1 --requests 5 --max-ttft-ms 900 --max-gap-ms 18").stdout
    assert "baton up MODEL --both 1 --max-gap-ms 18\n" in output


def test_any_card_can_be_described():
    figures = "--card-memory-gb 32 --card-bandwidth-gbs 1000 --card-tflops 100"
    output = plan(f"--cards 1 --card mine {figures} --requests 5").stdout
    weights, pool, _, _, token_ms, _ = re.search("TP 1 +yes (.*)", output)[1].split()
    assert (weights, pool) == ("16.1", "11.2")
    assert 15 < float(token_ms) < 18  # 15 GB are read for each token


def test_a_known_card_with_other_figures_is_not_passed_off_as_that_card():
    assert "1 H100, with other figures" in plan("--cards 1 --card-tflops 9 --requests 2").stdout


@pytest.mark.parametrize(
    ("flags", "length", "cause"),
    [
        ("--cards 0", 100, "--cards"),
        ("--speed nan", 100, "--speed"),
        ("", 200_000, "131,072 would fit"),
        ("--rate 3", 100, "--speed"),
        ("--card mine --card-tflops 9", 100, "give --card-memory-gb, --card-bandwidth-gbs"),
        ("--card-memory-gb 4 --cards 2", 100, "16 GB, do not fit"),
        ("--tensor-parallel-size 8", 100, "at most 4"),
        ("--quantization fp8", 100, "needs --model"),
        ("--url http://127.0.0.1:1 --card A100", 100, "omit --card"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, flags, length, cause):
    assert cause in str(plan_trace(tmp_path, flags, length).exception)
