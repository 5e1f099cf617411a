"""Slow tests of faults.

`make chaos` runs the first. SEED= chooses its requests and faults, and FAMILY= its model. A
family that reads pictures gets chats with pictures, and encode workers. ROUNDS= shortens it.
TWO_HOSTS= gives flags to workers that each span two network namespaces.
"""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import ROOT
from tests.models.support import CONFIGS, config_of, save_random
from tests.models.towers.cases import CASES
from tests.models.towers.support import save_vision_model
from tests.services.router import chaos, faults
from tests.services.router.fleet import Fleet, TwoHostFleet, living, replenish
from tests.support.cluster import Cluster, clean_environment, wait_for
from tests.support.oracle import greedy_tokens

ROUNDS = int(os.environ.get("ROUNDS") or 20)
TWO_HOSTS = os.environ.get("TWO_HOSTS", "").split()
NEWER = """
from baton.proto import codec
codec.PROTOCOL_VERSION += 1
from baton.cli import main
main()
"""


@pytest.fixture
def chaos_cluster(request, tmp_path):
    if not (case := os.environ.get("FAMILY") or (TWO_HOSTS and "qwen3_moe")):
        yield request.getfixturevalue("cluster")
        return
    if case not in CONFIGS | CASES:
        pytest.fail(f"FAMILY={case} is none of: {', '.join(CONFIGS | CASES)}", pytrace=False)
    folder, sees = tmp_path / "model", case in CASES
    save_vision_model(folder, case) if sees else save_random(folder, config_of(case))
    with (TwoHostFleet if TWO_HOSTS else Fleet)(folder, tmp_path, encoders=sees) as cluster:
        cluster.worker_flags = TWO_HOSTS
        replenish(cluster)
        yield cluster


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_long_chaos(chaos_cluster):
    rng = random.Random(int(os.environ.get("SEED", 0)))
    ends = (faults.kill, faults.terminate, faults.drain)
    of_workers = [
        (fault, role)
        for fault in (*ends, faults.change_role, faults.freeze, faults.pause)
        for role in ("prefill", "decode")
    ]
    every = [*of_workers, (faults.restart_redis, None), (faults.freeze_redis, None)]
    # Faults of one role never strike together. A new gateway needs Redis to find the workers.
    for at in (1, 7):
        every.insert(at, (faults.kill_gateway, None))
    if "encode" in chaos_cluster.roles:
        for at, fault in enumerate((faults.kill, faults.freeze, faults.pause, *ends[1:])):
            every.insert(3 * at, (fault, "encode"))
    if TWO_HOSTS:  # such a worker does not outlive a long freeze
        of_ranks = (faults.kill_a_rank, faults.freeze_a_rank, faults.terminate_host_1)
        every = [each for each in every if each[0] != faults.freeze or each[1] == "encode"]
        every[:0] = [(fault, role) for role in ("decode", "prefill") for fault in of_ranks]
    rounds = []
    for first in (every * ROUNDS)[:ROUNDS]:
        second = rng.choice(every)
        rounds.append([first] if second[1] == first[1] else [first, second])
    rng.shuffle(rounds)
    faults.run_rounds(chaos_cluster, rng, rounds, chaos.CLIENTS)


@pytest.mark.slow
def test_a_rolling_restart_under_load_fails_nothing(cluster):
    requests = chaos.mixed_requests(random.Random(1), chaos.CLIENTS)
    expected, lost = chaos.answers(cluster, requests), chaos.continued_jobs(cluster)

    def roll():
        for worker in living(cluster, "prefill", "decode"):
            assert worker.stop() == 0
            replenish(cluster)

    with ThreadPoolExecutor(1) as pool:
        rolling = pool.submit(roll)
        while not rolling.done():
            actual = chaos.answers(cluster, requests)
            chaos.count_near_ties(cluster.model, requests, expected, actual)
        rolling.result()
    chaos.assert_nothing_leaked(cluster)
    assert chaos.continued_jobs(cluster) == lost


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [{"prompt": [[n] * 40 for n in range(12)]}, {"prompt": [1], "n": 8}]
)
def test_a_request_that_crashes_its_workers_leaves_one(cluster, fields):
    workers = living(cluster, "prefill", "decode")
    for worker in workers:
        worker.expected = False
    reply = cluster.http.post("/v1/completions", json=fields | {"logits_processors": ["crash"]})
    assert (reply.status_code, "failed" in reply.text) == (503, True), reply.text
    assert cluster.http.post("/v1/completions", json=fields).status_code == 200
    (survivor,) = living(cluster, "prefill", "decode")
    survivor.expected = True


@pytest.mark.slow
def test_two_protocol_versions_serve_together_and_never_share_kv(tiny_model):
    def ask(number):
        body = {"prompt": [number % 3] * 100, "max_tokens": 20, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, "return_trace": True}
        reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
        assert reply["choices"][0]["token_ids"] == expected[number % 3]
        return {reply["trace"][part] for part in ("worker", "source", "lender")} - {None}

    def teams():
        pids = {row["id"]: row["pid"] for row in cluster.workers()}
        with ThreadPoolExecutor(12) as pool:
            return {frozenset(map(pids.get, ids)) for ids in pool.map(ask, range(36))}

    def add_newer(role):
        words = [role, tiny_model, "--redis-url", cluster.redis_url, "--device=cpu", "--threads=1"]
        worker = cluster.start(role, [sys.executable, "-c", NEWER, *words], clean_environment())
        wait_for(
            lambda: (worker.pid, "ready") in [(r["pid"], r["state"]) for r in cluster.workers()],
            180,
        )
        return worker.pid

    expected = [greedy_tokens(tiny_model, [number] * 100, 20) for number in range(3)]
    with Cluster(tiny_model) as cluster:
        old_prefill = cluster.add_worker("prefill").pid
        new_decode = add_newer("decode")
        cluster.wait_ready()
        assert teams() == {frozenset([new_decode])}
        assert [row["kv_bytes_received"] for row in cluster.wait_idle()] == [0, 0]

        old_decode = cluster.add_worker("decode").pid
        new_prefill = add_newer("prefill")
        cluster.wait_ready()
        old, new = frozenset([old_prefill, old_decode]), frozenset([new_prefill, new_decode])
        assert teams() == {old, new}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_partitions_between_network_namespaces(tiny_model):
    private = ["unshare", "--map-root-user", "--net"]
    probe = [*private, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe).returncode:
        pytest.skip("needs Linux, iproute2 and leave to make network namespaces")
    command = [*private, sys.executable, "-m", "tests.services.router.partitions", tiny_model]
    subprocess.run(command, check=True, cwd=ROOT)
