"""Data-parallel workers as real processes: hand-overs, idling, draining and dying."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from baton.services.common import heartbeat
from tests.engine.support import DEVICES, random_prompt
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.launcher.launcher import Launcher
from tests.services.router.fleet import Fleet
from tests.services.worker.support import complete, tokens_of
from tests.support.cluster import START_SECONDS, Cluster, wait_for
from tests.support.oracle import greedy_tokens
from tests.support.two_hosts import run_in_new_network

slow = pytest.mark.slow
TP = "--tensor-parallel-size"
DP_EP = ("--data-parallel-size", 2, "--enable-expert-parallel")
SMALL = ("--dtype", "float32", "--max-num-seqs", 8, "--max-num-batched-tokens", 64)
SMALL += ("--num-blocks", 256, "--max-model-len", 512)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_random(tmp_path_factory.mktemp("qwen"), config_of("qwen3_moe"))


def wait_for_rows(cluster, count):
    def ready():
        assert all(each.process.poll() is None for each in cluster.services if each.expected)
        return sum(row["state"] == "ready" for row in cluster.workers()) == count

    wait_for(ready, START_SECONDS, cluster.logs)


def rows_of(cluster, role):
    return [row for row in cluster.wait_idle() if row["role"] == role]


def serve_at_once(cluster, model, prompts, tolerance=2e-4):
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda each: complete(cluster, each, 12, logprobs=0), prompts))
    for prompt, (choice,) in zip(prompts, (each["choices"] for each in answers), strict=True):
        values = choice["logprobs"]["token_logprobs"]
        assert_logprobs_match(model, prompt, choice["token_ids"], values, tolerance)


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_two_ranks_hand_over_to_two_replicas_and_back(tmp_path, case, device):
    """On a GPU the replicas use NCCL, and so CUDA graphs, even if they share the card."""
    model, tolerance = save_random(tmp_path, config_of(case)), 2e-4 if device == "cpu" else 1e-3
    flags = (*SMALL, "--device", device, "--gpu-memory-utilization", 0.4)
    flags += ("--distributed-backend", "nccl") if device == "cuda" else ()
    with Cluster(model, ["--routing", "round-robin"]) as cluster:
        cluster.add_worker("prefill", TP, 2, *flags)
        cluster.add_worker("decode", *DP_EP, *flags)
        wait_for_rows(cluster, 3)
        lengths = (90, 5, 33, 64)
        serve_at_once(cluster, model, [random_prompt(n, n) for n in lengths], tolerance)
        (source,), replicas = rows_of(cluster, "prefill"), rows_of(cluster, "decode")
        assert all(row["prefill_tokens"] == 0 < row["generated_tokens"] for row in replicas)
        if case == "deepseek_v3":  # both senders hold every latent: 2 layers of 80 float32 values
            assert sum(row["kv_bytes_received"] for row in replicas) == sum(lengths) * 2 * 80 * 4
        assert 'baton:worker_expert_tokens_total{expert="4"' in cluster.http.get("/metrics").text

        for row, role in ((source, "decode"), *((row, "prefill") for row in replicas)):
            path = f"/admin/workers/{row['id']}/role"
            cluster.http.post(path, json={"role": role}).raise_for_status()
        serve_at_once(cluster, model, [random_prompt(n, n + 1) for n in lengths], tolerance)
        assert all(row["prefill_tokens"] for row in rows_of(cluster, "prefill"))
        assert rows_of(cluster, "decode")[0]["prefill_tokens"] == source["prefill_tokens"]


@slow
def test_replicas_sleep_when_idle_and_a_drained_one_serves_the_others_experts(qwen):
    with Cluster(qwen) as cluster, ThreadPoolExecutor(1) as pool:
        worker = cluster.add_worker("both", *DP_EP, *SMALL, "--speculate", "off")
        wait_for_rows(cluster, 2)
        tokens_of(cluster, [1, 2, 3])
        processes = [psutil.Process(row["pid"]) for row in cluster.wait_idle()]
        before = [sum(each.cpu_times()[:2]) for each in processes]
        time.sleep(2)
        assert all(sum(p.cpu_times()[:2]) - t < 0.2 for p, t in zip(processes, before, strict=True))

        prompt = random_prompt(9, 0)
        stream = pool.submit(tokens_of, cluster, prompt, 200)
        (busy,) = wait_for(lambda: [row for row in cluster.workers() if row["running"]])
        (idle,) = (row for row in cluster.workers() if row["id"] != busy["id"])
        held = psutil.Process(busy["pid"])
        held.suspend()  # for longer than an idle worker needs to drain
        cluster.http.post(f"/admin/workers/{idle['id']}/drain")
        time.sleep(1.5)
        held.resume()
        assert stream.result()[:60] == greedy_tokens(qwen, prompt, 60)
        assert len(stream.result()) == 200
        worker.expected = False
        assert worker.process.wait(30) == 0
        assert worker.log().count("draining, for at most") == 2


@slow
def test_a_paused_replica_serves_the_others_experts_and_none_sleeps(qwen):
    with Cluster(qwen) as cluster, ThreadPoolExecutor(1) as pool:
        cluster.add_worker("both", *DP_EP, *SMALL, "--speculate", "off")
        wait_for_rows(cluster, 2)
        prompt = random_prompt(9, 0)
        stream = pool.submit(tokens_of, cluster, prompt, 150)
        wait_for(lambda: any(row["running"] for row in cluster.workers()))
        cluster.http.post("/pause", params={"mode": "wait"}).raise_for_status()
        assert len(stream.result()) == 150
        cluster.http.post("/resume").raise_for_status()
        for path, body in (
            ("/sleep", None),
            ("/update_weights_from_disk", {"model_path": str(qwen)}),
        ):
            refusal = cluster.http.post(path, json=body)
            assert refusal.is_error
            assert "replicas that share experts" in refusal.text
        assert tokens_of(cluster, prompt) == stream.result()[:16] == greedy_tokens(qwen, prompt, 16)


@slow
def test_a_replicas_death_ends_its_worker_and_the_streams_go_on_elsewhere(qwen):
    with Cluster(qwen, ["--routing", "round-robin"]) as cluster, ThreadPoolExecutor(3) as pool:
        worker = cluster.add_worker("both", *DP_EP, *SMALL, "--speculate", "off")
        spare = cluster.add_worker("both", *SMALL)
        wait_for_rows(cluster, 3)
        prompts = [random_prompt(9, seed) for seed in range(3)]
        streams = [pool.submit(tokens_of, cluster, prompt, 400) for prompt in prompts]
        pids = {row["pid"] for row in cluster.workers()} - {spare.pid}
        wait_for(lambda: all(row["running"] for row in cluster.workers() if row["pid"] in pids))
        psutil.Process(*pids - {worker.pid}).kill()
        worker.expected = False
        assert worker.process.wait(15) == 1
        assert "rank 1 has ended" in worker.log()
        for prompt, stream in zip(prompts, streams, strict=True):
            assert stream.result() == tokens_of(cluster, prompt, 400)


@slow
def test_a_dense_models_replica_serves_while_another_is_held_up(tiny_model):
    with Cluster(tiny_model, ["--routing", "round-robin"]) as cluster:
        worker = cluster.add_worker("both", *DP_EP, *SMALL, "--peer-timeout", 30)
        wait_for_rows(cluster, 2)
        (other,) = {row["pid"] for row in cluster.workers()} - {worker.pid}
        psutil.Process(other).suspend()
        for prompt in (random_prompt(20, seed) for seed in range(2)):
            assert tokens_of(cluster, prompt) == greedy_tokens(tiny_model, prompt, 16)
        psutil.Process(other).resume()
        assert worker.stop() == 0


@slow
@pytest.mark.parametrize("interrupted", ["never", "while it drains", "once it has left"])
def test_an_idle_replica_lets_another_drain_unless_told_to_stop(tiny_model, tmp_path, interrupted):
    """The first is idle. The other's answer takes many seconds, and has nowhere to move to."""
    crawl = {"qualname": "crawl", "kwargs": {"mark": str(mark := tmp_path / "mark")}}
    with Fleet(tiny_model, tmp_path) as cluster, ThreadPoolExecutor(1) as pool:
        worker = cluster.add_worker("both", "--data-parallel-size", 2, *SMALL, "--speculate", "off")
        wait_for_rows(cluster, 2)
        (first,) = (row["id"] for row in cluster.workers() if row["pid"] == worker.pid)
        role = f"/admin/workers/{first}/role"
        cluster.http.post(role, json={"role": "prefill"}).raise_for_status()
        length = 80 if interrupted == "never" else 250
        answer = pool.submit(tokens_of, cluster, [1, 2, 3], length, logits_processors=[crawl])
        wait_for(lambda: any(r["generated_tokens"] > 1 for r in cluster.workers()))
        assert mark.is_symlink()
        worker.expected = False
        worker.process.terminate()
        if interrupted == "never":
            assert answer.result() == greedy_tokens(tiny_model, [1, 2, 3], length)
            assert worker.process.wait(30) == 0
            return
        wait_for(lambda: worker.log().count("draining, for at most") == 2)
        if interrupted == "once it has left":
            wait_for(lambda: "unreachable" in [row["state"] for row in cluster.workers()])
        worker.process.send_signal(signal.SIGINT)
        assert worker.process.wait(30) == 0
        assert "has ended or is frozen" not in worker.log()
        cluster.gateway.kill()
        assert answer.exception()


@slow
def test_baton_up_waits_for_every_replica_and_stops_them_all(qwen, tmp_path):
    with Launcher(tmp_path, qwen, "--decode-dp", 2, "--enable-expert-parallel", *SMALL) as up:
        with httpx.Client(base_url=up.wait_ready(), timeout=60, trust_env=False) as http:
            rows = http.get("/admin/workers").json()["workers"]
            assert sorted(row["role"] for row in rows) == ["decode", "decode", "prefill"]
            prompt = random_prompt(40, 0)
            assert tokens_of(SimpleNamespace(http=http), prompt) == greedy_tokens(qwen, prompt, 16)
        up.process.send_signal(signal.SIGINT)
        assert up.wait_gone() == 0
        assert "Traceback" not in up.log()
        assert "has ended" not in up.log()


def test_a_stalled_replica_stops_the_heartbeat_that_all_share(tmp_path, monkeypatch):
    monkeypatch.setenv(heartbeat.HEARTBEAT_VARIABLE, str(file := tmp_path / "beat"))
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.1)

    async def beats_within(seconds):
        before = file.stat().st_mtime_ns
        await asyncio.sleep(seconds)
        return file.stat().st_mtime_ns != before

    async def check():
        is_healthy = False
        heartbeat.start_heartbeat(lambda: is_healthy)
        heartbeat.start_heartbeat()
        assert not await beats_within(0.25)
        is_healthy = True
        assert await beats_within(0.6)

    asyncio.run(check())


@slow
def test_replicas_on_two_hosts():
    run_in_new_network(Path(__file__).with_name("replicas_check.py"))
