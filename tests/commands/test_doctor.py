"""An operator's tools. They disturb counters and caches, so they get a cluster of their own."""

import json
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace

import baton as package
from baton.doctor import transfer
from baton.services.common.processes import free_port
from tests.commands.bit_flipper import bit_flipper, free_ports
from tests.support.cluster import Cluster, wait_for
from tests.support.scripted import baton

SHARED = ["--namespace", "blue", "--cluster-secret", "the-secret-of-this-test"]


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    with Cluster(tiny_model, [*SHARED, "--min-decode", 1]) as cluster:
        port = free_port()
        cluster.probes = f"http://127.0.0.1:{port}"
        cluster.add_worker(
            "prefill",
            *SHARED,
            "--advertise-host",
            "localhost",
            "--host-cache-gb",
            0.001,
            "--num-blocks",
            40,
        )
        cluster.decoder = cluster.add_worker(
            "decode",
            *SHARED,
            "--probe-port",
            port,
            "--profile-dir",
            tmp_path_factory.mktemp("traces"),
        )
        cluster.while_loading = wait_for(lambda: probe(cluster), 60)
        cluster.wait_ready()
        yield cluster


def probe(cluster):
    try:
        return [httpx.get(f"{cluster.probes}/{path}").status_code for path in ("health", "ready")]
    except httpx.TransportError:
        return None


def doctor(cluster, *flags):
    result = baton("doctor", "--redis-url", cluster.redis_url, *SHARED, *flags)
    failures = re.findall(r"^FAIL  (.*\n +\S.*)", result.stdout, re.MULTILINE)
    assert result.exit_code == bool(failures), result.stdout
    return result.stdout, failures


def test_a_healthy_fleet(fleet):
    report, failures = doctor(fleet)
    assert failures == []
    assert "ready at tcp://localhost:" in report
    way = "shm" if sys.platform == "linux" else "zmq"
    line = rf"-> \S+: {way} .* MB/s, checksums match, log-probabilities within 0.000"
    assert len(re.findall(line, report)) == 2
    wait_for(lambda: all(row["kv_bytes_received"] and row["kv_routes"] for row in fleet.workers()))
    one, other = fleet.workers()
    assert (one["version"], one["fingerprint"]) == (package.__version__, other["fingerprint"])


def test_the_kv_of_another_prompt_would_be_noticed(fleet, monkeypatch):
    def swapped(**fields):
        request = real(**fields)
        return (
            replace(request, prompt=[7] * 255 + request.prompt[-1:]) if request.source else request
        )

    real = transfer.Generate
    monkeypatch.setattr(transfer, "Generate", swapped)
    monkeypatch.setattr(transfer, "random", random.Random(0))
    assert [" off" in failure for failure in doctor(fleet)[1]] == [True, True]


def test_a_failed_trial_is_not_hidden_by_an_earlier_transfer(fleet, monkeypatch):
    def astray(**fields):
        return real(**fields | ({"source": nowhere.pop()} if nowhere else {}))

    real, nowhere = transfer.Generate, [f"tcp://127.0.0.1:{free_port()}"]
    assert doctor(fleet)[1] == []
    monkeypatch.setattr(transfer, "Generate", astray)
    # As other traffic would make it.
    monkeypatch.setattr(transfer, "_bytes_received", lambda _: time.monotonic_ns())
    assert ["no KV arrived" in failure for failure in doctor(fleet)[1]] == [True]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_one_flipped_bit_is_caught_between_unlike_workers(deep_model):
    flags = [*SHARED, "--kv-connector", "zmq"]
    with Cluster(deep_model, SHARED) as cluster, bit_flipper(ports := free_ports(3)) as faulty:
        cluster.add_worker("prefill", *flags, "--tensor-parallel-size", 2, "--block-size", 32)
        behind_it = ["--port", ports[0], "--advertise-host", "127.0.0.2"]
        cluster.add_worker("decode", *flags, "--pipeline-parallel-size", 2, *behind_it)
        cluster.wait_ready()
        report, failures = doctor(cluster)
        assert (report.count("MB/s, checksums match"), failures) == (2, [])
        faulty.set()
        (failure,) = doctor(cluster)[1]
        assert re.match(r"prefill-\w+ -> decode-\w+: the checksums of the KV differ", failure)
        cluster.wait_idle()


def test_a_missing_secret_file_is_not_made(tmp_path):
    result = baton("doctor", "--cluster-secret-file", tmp_path / "typo")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "there is no --cluster-secret-file" in result.stdout


def test_mistakes_are_named(fleet):
    for flags, expected in [
        (["--cluster-secret", "another-long-secret", "--peer-timeout", 0.5], "another secret"),
        (["--cluster-secret", "short"], "at least 16"),
        (["--namespace", ""], "lists no worker"),
        (["--redis-url", f"redis://127.0.0.1:{free_port()}"], "Check --redis-url"),
    ]:
        failures = doctor(fleet, *flags)[1]
        assert failures
        assert all(expected in failure for failure in failures)


def complete(cluster, prompt):
    body = {"model": cluster.model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
    answer = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_reset_empties_both_tiers_of_the_prefix_cache(fleet):
    prompts = ["a" * 480, "b" * 480]  # the second pushes most of the first into host memory
    cold = [complete(fleet, prompt) for prompt in prompts]
    assert [complete(fleet, prompt) for prompt in prompts] == [(text, 480) for text, _ in cold]
    assert len(fleet.http.post("/admin/reset-prefix-cache").json()["workers"]) == 2
    assert [complete(fleet, prompt) for prompt in prompts] == [(text, 0) for text, _ in cold]
    fleet.wait_idle()


def test_the_profiler(fleet):
    ids = {row["role"]: row["id"] for row in fleet.workers()} | {"nobody": "nobody"}

    def ask(role, verb):
        return fleet.http.post(f"/admin/workers/{ids[role]}/{verb}-profile")

    assert ask("nobody", "start").status_code == 404
    assert "--profile-dir" in ask("prefill", "start").text
    assert [ask("decode", verb).status_code for verb in ("stop", "start", "start")] == [
        400,
        200,
        400,
    ]
    body = {"model": fleet.model, "prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
    fleet.http.post("/v1/completions", json=body).raise_for_status()
    trace = json.loads(Path(ask("decode", "stop").json()["trace"]).read_text())
    assert any(event.get("name", "").startswith("aten::") for event in trace["traceEvents"])


def test_probes_from_loading_to_a_drain(fleet):
    assert (fleet.while_loading, probe(fleet)) == ([200, 503], [200, 200])
    metrics = httpx.get(f"{fleet.probes}/metrics").text
    assert re.findall(r'^baton:worker_ready.*role="(\w+)".* 1.0', metrics, re.MULTILINE) == [
        "decode"
    ]
    assert fleet.http.get("/ready").status_code == 200

    fleet.decoder.process.terminate()
    wait_for(lambda: probe(fleet) == [200, 503])
    wait_for(lambda: fleet.http.get("/ready").status_code == 503)
    assert "ready" in [row["state"] for row in fleet.workers()]


@pytest.mark.slow
def test_a_fleet_with_two_fingerprints_serves_and_moves_no_kv(tiny_model):
    with Cluster(tiny_model, [*SHARED, "--local-prefill-below", 0]) as cluster:
        cluster.add_worker("prefill", *SHARED, "--kv-cache-dtype", "fp8")
        cluster.add_worker("decode", *SHARED)
        cluster.wait_ready()
        for letter in "abcabc":
            body = {
                "model": cluster.model,
                "prompt": letter * 200,
                "max_tokens": 5,
                "ignore_eos": True,
            }
            assert (
                cluster.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"]
                == 5
            )
        report, failures = doctor(cluster)
        assert (report.count("no KV moves between them"), failures) == (2, [])
        rows = cluster.wait_idle()
        assert len({row["fingerprint"] for row in rows}) == 2
        assert [row["kv_bytes_received"] for row in rows] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["4", "6"])
def test_two_hosts_as_the_docs_say(tiny_model, tmp_path, version):
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip", "openssl", "redis-server"]))
    if not tools or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs network namespaces, iproute2, openssl and redis-server")
    module = [sys.executable, "-m", "tests.commands.two_hosts", tiny_model, tmp_path, version]
    subprocess.run(["unshare", "--net", *module], check=True)
