"""What is done to a cluster while it serves. Each fault is a context manager."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.services.router import chaos
from tests.services.router.fleet import living, replenish
from tests.support.cluster import wait_for
from tests.support.two_hosts import ranks_of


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
def drain_under_a_stream(cluster, _, rng):
    """Whether other streams move is a race. This one is too slow to end where it began."""

    def ask(**fields):
        reply = cluster.http.post("/v1/completions", json=body | fields).raise_for_status().json()
        return reply["choices"][0]["token_ids"], reply["trace"]

    body = {"prompt": [1, 2, 3], "max_tokens": 300, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "return_trace": True}
    mark = cluster.folder / f"crawling-{len(cluster.services)}"
    crawl = {"qualname": "crawl", "kwargs": {"mark": str(mark)}}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, logits_processors=[crawl])
        wait_for(mark.is_symlink)
        (victim,) = (each for each in cluster.services if each.pid == int(os.readlink(mark)))
        with drain(cluster, victim, rng):
            yield
        tokens, trace = answer.result()
    assert (trace["migrations"], trace["failovers"]) == (1, 0)
    assert tokens == ask()[0]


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
def kill_a_rank(cluster, victim, rng):
    """Any rank of a worker on two hosts. Both hosts must then end by themselves."""
    victim.expected = False
    rng.choice(ranks_of(victim)).kill()
    yield
    assert victim.process.wait(30)
    assert victim.other_host.process.wait(30)


@contextlib.contextmanager
def freeze_a_rank(cluster, victim, rng):
    """Until the host without that rank has ended."""
    victim.expected, ranks = False, ranks_of(victim)
    (rank := rng.choice(ranks)).suspend()
    yield
    spared = victim.other_host if rank in ranks[: len(ranks) // 2] else victim
    assert spared.process.wait(30) == 1
    with contextlib.suppress(psutil.NoSuchProcess):
        rank.resume()
    assert victim.process.wait(30) == victim.other_host.process.wait(30) == 1


@contextlib.contextmanager
def terminate_host_1(cluster, victim, rng):
    victim.expected = False
    assert victim.other_host.stop() == victim.process.wait(30) == 0
    yield


@contextlib.contextmanager
def restart_redis(cluster, victim, rng):
    cluster.redis.kill()
    try:
        yield
    finally:
        cluster.restart_redis()


@contextlib.contextmanager
def kill_gateway(cluster, victim, rng):
    """Once its streams are long enough to need Redis, in about half of the cases."""
    time.sleep(rng.choice([0, 1.5]))
    cluster.earlier_migrations = chaos.migrations(cluster)
    cluster.has_gateway.clear()
    cluster.restart_gateway()
    cluster.wait_ready()
    cluster.has_gateway.set()
    yield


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
    if "encode" in cluster.roles:
        requests = [chaos.with_pictures(rng, request) for request in requests]
    expected, before = chaos.answers(cluster, requests), chaos.continued_jobs(cluster)
    actual, moved_before = [], chaos.migrations(cluster)
    for number, faults in enumerate(rounds):
        replenish(cluster)
        if "encode" in cluster.roles:  # or the undisturbed run's rows would spare every tower
            cluster.http.post("/admin/reset-prefix-cache").raise_for_status()
        victims = {role: rng.choice(living(cluster, role)) for role in cluster.roles}
        strike = together([fault(cluster, victims.get(role), rng) for fault, role in faults])
        actual += chaos.answers(cluster, requests[number * size : (number + 1) * size], strike)
        print(*(f"{fault.__name__} {role or ''}".strip() for fault, role in faults), sep=" + ")
        chaos.assert_nothing_leaked(cluster)  # now, as a later round may replace the worker
    ties = chaos.count_near_ties(cluster.model, requests, expected, actual)
    continued = chaos.continued_jobs(cluster) - before
    moved = chaos.migrations(cluster) - moved_before
    print(f"{len(actual)} requests, {continued} failovers, {moved} moves, {ties} near-ties")
    print(f"{cluster.resumed_streams} streams resumed at another gateway")
    assert cluster.resumed_streams or not any((kill_gateway, None) in each for each in rounds)
    assert continued
    draining = {(terminate, "decode"), (drain, "decode"), (drain_under_a_stream, None)}
    assert moved or not any(draining.intersection(each) for each in rounds)
