"""`baton doctor`, probes and namespaces. Trials spoil counters, so this has its own cluster."""

import random
import re
import shutil
import subprocess
import sys

import httpx
import pytest
from msgspec.structs import replace

import baton as package
from baton.doctor import transfer
from baton.services.launcher.processes import free_port
from tests.support.cluster import Cluster, wait_for
from tests.support.scripted import baton

SHARED = ["--namespace", "blue", "--cluster-secret", "the-secret-of-this-test"]


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Cluster(tiny_model, [*SHARED, "--min-decode", 1]) as cluster:
        port = free_port()
        cluster.probes = f"http://127.0.0.1:{port}"
        cluster.add_worker("prefill", *SHARED, "--advertise-host", "localhost")
        cluster.decoder = cluster.add_worker("decode", *SHARED, "--probe-port", port)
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
    assert len(re.findall(rf"-> \S+: {way} .* MB/s, log-probabilities within 0.000", report)) == 2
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
@pytest.mark.parametrize("version", ["4", "6"])
def test_two_hosts_as_the_docs_say(tiny_model, tmp_path, version):
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip", "openssl", "redis-server"]))
    if not tools or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs network namespaces, iproute2, openssl and redis-server")
    module = [sys.executable, "-m", "tests.launch.two_hosts", tiny_model, tmp_path, version]
    subprocess.run(["unshare", "--net", *module], check=True)
