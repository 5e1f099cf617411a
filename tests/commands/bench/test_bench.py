import json
import signal
import statistics
import subprocess
import sys
import threading
import time
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from baton.bench import driver
from baton.bench.loads import Load
from baton.proto.errors import SetupError
from baton.services.common.processes import free_port
from tests.support.cluster import wait_for
from tests.support.scripted import baton, plain, text, usage


@pytest.fixture
def bench(tmp_path):
    def bench(url, flags, *more):
        path = tmp_path / "results.json"
        bench.output = baton("bench", url, "--json", path, *flags.split(), *more).stdout
        return json.loads(path.read_text())["runs"]

    return bench


def after_warm_up(script):
    return lambda body: plain(body) if body["messages"][0]["content"] == "Hi" else script(body)


def test_every_load_against_a_real_cluster(tiny_cluster, bench):
    sizes = "--requests 4 --input-tokens 32 --output-tokens 6"
    runs = bench(tiny_cluster.url, f"{sizes} --endpoint completions --concurrency 1,4")
    for run in runs:  # with a BOS each
        assert (run["input_tokens"], run["output_tokens"], run["cached_tokens"]) == (4 * 33, 24, 0)

    shared = "--load shared-prefix --prefixes 1 --prefix-tokens 64 --endpoint completions"
    (run,) = bench(f"{tiny_cluster.url}/v1/", f"{sizes} {shared}")
    assert run["cached_tokens"] == 3 * 64

    (run,) = bench(tiny_cluster.url, f"{sizes} --load multi-turn --turns 3 --rate 50")
    assert (run["completed"], run["output_tokens"]) == (12, 72)
    assert run["cached_tokens"] >= 4 * (32 + 64)

    (run,) = bench(tiny_cluster.url, f"{sizes} --load agent --turns 2 --prefix-tokens 160")
    assert run["completed"] == 8
    assert run["cached_tokens"] >= 7 * 160  # all but the first request find the system prompt
    assert 0 < run["later_ttft_ms"]["max"] <= run["ttft_ms"]["max"]

    (run,) = bench(tiny_cluster.url, f"{sizes} --endpoint embeddings --batch-size 3")
    assert (run["input_tokens"], run["output_tokens"], run["short"]) == (4 * 3 * 33, 0, 0)
    tiny_cluster.wait_idle()


def test_a_rerank_load_takes_its_documents_from_a_file(scripted, bench, tmp_path):
    (path := tmp_path / "texts.txt").write_text("a\nb\nc\nd\n")
    scripted.script = lambda body: b'{"usage": {"prompt_tokens": 7}}'
    (run,) = bench(scripted.url, "--endpoint rerank --batch-size 2 --prompts", path)
    assert [body["documents"] for body in scripted.bodies[1:]] == [["a", "b"], ["c", "d"]]
    assert (run["completed"], run["input_tokens"], run["uncounted"]) == (2, 14, 0)


def test_the_clock_stops_at_text(scripted, bench):
    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    thought = b': ping\r\n\r\ndata:{"choices": [{"delta": {"reasoning_content": "hm"}}]}\r\n\r\n'
    steps = [role, 0.1, thought, 0.2, text("a b c", "length"), usage(9, 4)]
    scripted.script = after_warm_up(lambda body: steps)
    (run,) = bench(scripted.url, "--requests 1 --output-tokens 4 --max-ttft-ms 50")
    assert run["ttft_ms"]["p50"] >= 100
    assert run["ttft_ms"]["p50"] + run["gap_ms"]["p50"] >= 300
    assert run["gap_ms"]["p50"] > 0
    assert (run["output_tokens"], run["goodput_per_s"]) == (4, 0)
    assert "within --max-ttft-ms 50" in bench.output


@pytest.mark.parametrize("pace", ["--concurrency 120", "--rate 5000"])
def test_requests_do_not_wait_for_each_other(scripted, bench, pace):
    everyone = threading.Barrier(120, timeout=20)
    scripted.script = after_warm_up(lambda body: (everyone.wait(), plain(body))[1])
    assert bench(scripted.url, f"--requests 120 --output-tokens 1 {pace}")[0]["completed"] == 120


def test_concurrency_is_a_limit(scripted, bench):
    scripted.script = after_warm_up(lambda body: [0.05, *plain(body)])
    assert bench(scripted.url, "--requests 6 --concurrency 2")[0]["seconds"] >= 3 * 0.05


def test_every_user_has_requests_or_that_is_said(scripted, bench, tmp_path):
    (run,) = bench(scripted.url, "--concurrency 9 --output-tokens 1")
    assert run["completed"] == 36
    assert "of the users" not in bench.output
    (path := tmp_path / "a.txt").write_text("a\nb\n")
    for load in (["--prompts", path], ["--load", "multi-turn", "--requests", 2]):
        bench(scripted.url, "--concurrency 3 --output-tokens 1", *load)
        assert "only 2 of the users" in bench.output


@pytest.fixture
def made(monkeypatch):
    """When each conversation was made. The third holds the client up."""
    times, conversations = [], Load.conversations

    def noted(*arguments):
        for conversation in conversations(*arguments):
            time.sleep(0.15 if len(times) == 2 else 0)
            times.append(time.monotonic())
            yield conversation

    monkeypatch.setattr(Load, "conversations", noted)
    return times


def test_prompts_are_made_before_the_clock_starts(scripted, bench, made, monkeypatch):
    monkeypatch.setattr(driver, "AHEAD_SECONDS", 600)
    bench(scripted.url, "--requests 4 --concurrency 2 --output-tokens 1")
    assert made[-1] < min(scripted.times[1:])


def test_the_clients_own_delay_is_remarked_on(scripted, bench, made, monkeypatch):
    monkeypatch.setattr(driver, "AHEAD_SECONDS", 0)
    (run,) = bench(scripted.url, "--requests 3 --concurrency 2 --output-tokens 1")
    assert made[1] < min(scripted.times[1:]) < made[2]
    assert run["client_late_ms"] > 100
    assert "this client fell up to" in bench.output


def test_poisson_arrivals(scripted, bench):
    (run,) = bench(scripted.url, "--requests 60 --rate 100 --output-tokens 1")
    waits = [later - earlier for earlier, later in pairwise(scripted.times[1:])]
    assert run["seconds"] + run["client_late_ms"] / 1000 > 0.4
    assert statistics.stdev(waits) > 0.5 * statistics.mean(waits)  # even spacing would give 0


def test_a_trace_keeps_its_times(scripted, bench, tmp_path):
    row = {"input_length": 9, "output_length": 3, "hash_ids": [0]}
    rows = [row | {"timestamp": stamp} for stamp in (50_000, 350_000)]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (run,) = bench(scripted.url, "--speed 1000 --trace", path)
    assert 0.29 <= run["seconds"] + run["client_late_ms"] / 1000 < 30
    assert scripted.bodies[1] == scripted.bodies[2]


def test_a_later_turn_holds_the_real_answers(scripted, bench):
    bench(
        scripted.url, "--load multi-turn --turns 2 --requests 1 --output-tokens 3 --no-ignore-eos"
    )
    _, first, second = scripted.bodies
    answer = {"role": "assistant", "content": "la la la "}
    assert second["messages"][:-1] == [*first["messages"], answer]
    assert "ignore_eos" not in second


def test_failures_are_counted_and_explained(scripted, bench):
    answers = iter(
        [
            429,
            [text("a")],
            [text("a"), {"error": {"message": "worker lost"}}],
            [b"data: <html>\n\n"],
            [b"data: " + b" " * 2**22 + b"\n\n"],
            [text("a"), 3.0],
            [text("a"), text("b", "stop")],
        ]
    )
    scripted.script = after_warm_up(lambda body: next(answers))
    (run,) = bench(scripted.url, "--requests 7 --timeout 1")
    assert (run["completed"], run["failed"], run["output_tokens"]) == (1, 6, 2)
    for cause in ("429", "finish reason", "worker lost", "cannot read", "within 1 s"):
        assert any(cause in message for message in run["errors"])
    assert "answered 429: [bold]No [2Jroom." in bench.output
    assert "1 came without usage" in bench.output


def test_an_aborted_answer_has_failed(scripted, bench):
    reasons = iter(["abort", "error", "stop"])
    scripted.script = after_warm_up(lambda body: [text("a"), text("", next(reasons))])
    (run,) = bench(scripted.url, "--requests 3 --max-ttft-ms 1e6")
    assert (run["completed"], run["failed"]) == (1, 2)
    assert run["goodput_per_s"] == 1 / run["seconds"]
    assert 'finish reason "abort"' in bench.output
    assert "1 got fewer tokens" in bench.output  # though it came without usage


def test_done_ends_a_stream_that_stays_open(scripted, bench):
    scripted.script = after_warm_up(lambda body: [*plain(body), b"data: [DONE]\n\n", 30.0])
    assert bench(scripted.url, "--requests 1 --timeout 10")[0]["completed"] == 1


def test_tool_calls_are_output(scripted, bench):
    call = {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "1"}}]}}]}
    scripted.script = lambda body: [call, call, call, text("", "tool_calls")]
    (run,) = bench(scripted.url, "--requests 1")
    assert run["output_tokens"] == 3
    assert run["gap_ms"]


def test_a_server_that_serves_nothing_is_an_error(scripted, bench, tmp_path):
    with pytest.raises(SetupError, match=r"connection to .* failed"):
        bench(f"127.0.0.1:{free_port()}", "")
    scripted.script = lambda body: 401
    with pytest.raises(SetupError, match="answered 401"):
        bench(scripted.url, "")
    assert len(scripted.bodies) == 1
    scripted.script = after_warm_up(lambda body: 400)
    with pytest.raises(SetupError, match="every request failed at concurrency 1"):
        bench(scripted.url, "--requests 2")
    assert json.loads((tmp_path / "results.json").read_text())["runs"][0]["failed"] == 2


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_the_finished_levels(scripted, tmp_path, stop, status):
    scripted.script = lambda body: plain(body) if len(scripted.bodies) < 3 else [30.0]
    flags = ["--requests", "1", "--concurrency", "1,2", "--json", tmp_path / "r.json"]
    with subprocess.Popen(
        [sys.executable, "-m", "baton", "bench", scripted.url, *flags]
    ) as process:
        wait_for(lambda: len(scripted.bodies) == 3)
        process.send_signal(stop)
        assert process.wait(20) == status
    assert len(json.loads((tmp_path / "r.json").read_text())["runs"]) == 1


def test_a_plot_of_two_servers(scripted, bench, tmp_path):
    bench(scripted.url, "--requests 2 --concurrency 1,2 --label $\\first<$")
    earlier = (tmp_path / "results.json").rename(tmp_path / "earlier.json")
    plot = tmp_path / "plot.svg"
    bench(scripted.url, "--requests 2 --rate 77 --label _second --overlay", earlier, "--plot", plot)
    words = " ".join(ElementTree.parse(plot).getroot().itertext())
    for expected in ("$\\first<$ (random", "_second (random", "77", "rate or concurrency"):
        assert expected in words

    earlier.write_text(earlier.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(SetupError, match="has version 2"):
        bench(scripted.url, "--overlay", earlier, "--plot", plot)
    earlier.write_text('{"version": 3, "levels": []}')
    with pytest.raises(SetupError, match="has version 3"):
        bench(scripted.url, "--overlay", earlier, "--plot", plot)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 1 --concurrency 2", "only one of --concurrency"),
        ("--concurrency 1.5", "--concurrency takes a list"),
        ("--rate 1,nan", "--rate must be above 0"),
        ("--speed 2", "needs --trace"),
        ("--trace-scale 0.5", "--trace-scale needs --trace"),
        ("--input-tokens 99999999999", "--input-tokens must be"),
        ("--load multi-turn --prompts a.txt", "only one of --load"),
        ("--json absent/r.json", "cannot write"),
        ("--prompts a.txt --json ./a.txt", "would be overwritten"),
        ("--plot p.png --overlay a.txt", "not the --json file"),
        ("--plot p.png", "pip install matplotlib"),
        ("--tokenizer .", "no usable tokenizer .* with --tokenizer"),
    ],
)
def test_mistakes_are_found_before_any_request(scripted, monkeypatch, tmp_path, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "baton.bench.plot", raising=False)
    (tmp_path / "a.txt").write_text("Hello")
    with pytest.raises(SetupError, match=message):
        baton("bench", scripted.url, *flags.split())
    assert scripted.bodies == []
