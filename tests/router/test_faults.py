"""Requests under faults. `make chaos` runs the long form; SEED= chooses requests and faults."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.router import chaos
from tests.router.fleet import living, replenish
from tests.support.cluster import wait_for

ROUNDS = 20


@contextlib.contextmanager
def kill(cluster, victim, rng):
    victim.kill()
    yield


@contextlib.contextmanager
def terminate(cluster, victim, rng):
    assert victim.stop() == 0
    yield


@contextlib.contextmanager
def drain(cluster, victim, rng):
    victim.expected = False
    command(cluster, victim, "drain")
    yield
    assert victim.process.wait(60) == 0


@contextlib.contextmanager
def change_role(cluster, victim, rng):
    other = "prefill" if victim.name == "decode" else "decode"
    command(cluster, victim, "role", json={"role": rng.choice([other, other, "both"])})
    try:
        yield
    finally:
        command(cluster, victim, "role", json={"role": victim.name})


def command(cluster, worker, name, **body):
    (row,) = (row for row in cluster.workers() if row["pid"] == worker.pid)
    cluster.http.post(f"/admin/workers/{row['id']}/{name}", **body).raise_for_status()


@contextlib.contextmanager
def freeze(cluster, victim, rng):
    """Until every request has ended."""
    victim.freeze()
    try:
        yield
    finally:
        victim.thaw()


@contextlib.contextmanager
def pause(cluster, victim, rng):
    """For less than it takes to be given up, or a little more."""
    victim.freeze()
    timer = threading.Timer(rng.uniform(0.5, 2.5), victim.thaw)
    timer.start()
    yield
    timer.join()


@contextlib.contextmanager
def restart_redis(cluster, victim, rng):
    cluster.redis.kill()
    try:
        yield
    finally:
        cluster.restart_redis()


def freeze_redis(cluster, victim, rng):
    return freeze(cluster, cluster.redis, rng)


@contextlib.contextmanager
def together(faults):
    with contextlib.ExitStack() as stack:
        for fault in faults:
            stack.enter_context(fault)
        yield


def run_rounds(cluster, rng, rounds, size):
    """A round is a list of (fault, the role of its victim), all of which strike at once."""
    requests = chaos.mixed_requests(rng, size * len(rounds))
    expected, before = chaos.answers(cluster, requests), chaos.continued_jobs(cluster)
    actual, moved_before = [], chaos.migrations(cluster)
    for number, faults in enumerate(rounds):
        replenish(cluster)
        victims = {role: rng.choice(living(cluster, role)) for role in ("prefill", "decode")}
        strike = together([fault(cluster, victims.get(role), rng) for fault, role in faults])
        actual += chaos.answers(cluster, requests[number * size : (number + 1) * size], strike)
        print(*(f"{fault.__name__} {role or ''}".strip() for fault, role in faults), sep=" + ")
        chaos.assert_nothing_leaked(cluster)  # now, as a later round may replace the worker
    ties = chaos.count_near_ties(cluster.model, requests, expected, actual)
    continued = chaos.continued_jobs(cluster) - before
    moved = chaos.migrations(cluster) - moved_before
    print(f"{len(actual)} requests, {continued} failovers, {moved} moves, {ties} near-ties")
    assert continued
    assert moved


def test_the_check_excuses_only_near_ties(cluster):
    rng = random.Random(0)
    for temperature, grammar in [(0, None), (1, None), (1, chaos.GRAMMAR)]:
        (request,) = chaos.mixed_requests(rng, 1)
        request |= {"temperature": temperature, "n": 2, "max_tokens": 30, "frequency_penalty": 0.5}
        request |= {"structured_outputs": grammar, "ignore_eos": not grammar}
        (answer,) = chaos.answers(cluster, [request])
        tokens, text = answer[1]
        best = [
            chaos.next_scores(cluster.model, request, 1, tokens[:n]).argmax() for n in range(30)
        ]
        assert best == tokens
        wrong = [answer[0], ([*tokens[:-1], tokens[-1] ^ 1], text)]
        with pytest.raises(AssertionError, match="choice 1 differs at token 29"):
            chaos.count_near_ties(cluster.model, [request], [answer], [wrong])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_long_chaos(cluster):
    rng = random.Random(int(os.environ.get("SEED", 0)))
    of_workers = [
        (f, role)
        for f in (kill, terminate, drain, change_role, freeze, pause)
        for role in ("prefill", "decode")
    ]
    every = [*of_workers, (restart_redis, None), (freeze_redis, None)]
    rounds = []
    for first in (every * ROUNDS)[:ROUNDS]:
        second = rng.choice(every)
        rounds.append([first] if second[1] == first[1] else [first, second])
    rng.shuffle(rounds)
    run_rounds(cluster, rng, rounds, chaos.CLIENTS)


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


def test_short_chaos(cluster):
    rounds = [
        [(freeze, "decode"), (restart_redis, None)],
        [(drain, "decode"), (change_role, "prefill")],
        [(kill, "prefill"), (kill, "decode")],
    ]
    run_rounds(cluster, random.Random(0), rounds, 12)
    wait_for(lambda: sum(row["state"] == "ready" for row in cluster.workers()) == 2)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_partitions_between_network_namespaces(tiny_model):
    private = ["unshare", "--map-root-user", "--net"]
    probe = [*private, "ip", "link", "add", "type", "veth"]
    if not shutil.which("unshare") or subprocess.run(probe).returncode:
        pytest.skip("needs Linux, iproute2 and leave to make network namespaces")
    command = [*private, sys.executable, "-m", "tests.router.partitions", tiny_model]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
