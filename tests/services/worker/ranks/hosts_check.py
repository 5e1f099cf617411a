"""Workers across two network namespaces. `test_hosts.py` runs this file in a new one."""

import asyncio
import json
import re
import time
from pathlib import Path

import psutil
import pytest

from baton.doctor.main import _listed_workers
from baton.services.common.settings import ClusterSettings
from tests.engine.support import random_prompt
from tests.models.support import config_of, save_random
from tests.services.worker.ranks.test_pipeline import CHUNKS, assert_handed_over, sizes
from tests.support.oracle import greedy_tokens
from tests.support.two_hosts import ADDRESSES, TwoHosts, ranks_of

QUICK = "--peer-timeout", 1


def listening_addresses(process):
    return {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}


def listening_addresses_on_host_1(process):
    """psutil reads only this namespace's table."""
    tables = (Path(f"/proc/{process.pid}/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()]
    listening = (row[1].partition(":")[0] for row in rows if row[3] == "0A")
    return {".".join(map(str, bytes.fromhex(address)[::-1])) for address in listening}


@pytest.mark.parametrize(
    ("case", "prefill", "decode"),
    [("deepseek_v3", sizes(2), sizes(1, 4)), ("qwen3_moe", sizes(1, 2), sizes(2, 2))],
)
def test_two_hosts_of_two_ranks_match_transformers(tmp_path, case, prefill, decode):
    model = save_random(tmp_path, config_of(case, num_hidden_layers=4))
    with TwoHosts(model) as cluster:
        cluster.add_worker("prefill", *prefill, *CHUNKS)
        cluster.decode = worker = cluster.add_worker("decode", *decode)
        cluster.wait_ready()
        assert_handed_over(cluster, model)

        listed = asyncio.run(_listed_workers(ClusterSettings(redis_url=cluster.redis_url)))
        hosts = [re.search("//(.*):", each)[1] for each in listed[0].kv_addresses]
        assert hosts == [ADDRESSES[0]] * 2 + [ADDRESSES[1]] * 2
        first, second, third, _ = ranks_of(worker)
        assert listening_addresses(first) == listening_addresses(second) == {ADDRESSES[0]}
        assert listening_addresses_on_host_1(third) == {ADDRESSES[1]}


@pytest.fixture(scope="module")
def cluster(deep_model):
    with TwoHosts(deep_model, QUICK) as cluster:
        cluster.add_worker("prefill", *QUICK, spread=False)
        yield cluster


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut"])
def test_a_lost_rank_ends_both_hosts_and_its_stream_goes_on(cluster, deep_model, fault):
    worker = cluster.add_worker("decode", *sizes(1, 4), *QUICK)
    cluster.wait_ready()
    ranks, prompt, tokens = ranks_of(worker), random_prompt(20, 30), []
    strike = {
        "kill": ranks[3].kill,
        "freeze": ranks[3].suspend,
        "cut": lambda: cluster.ip(1, f"route add blackhole {ADDRESSES[0]}"),
    }[fault]
    body = {"prompt": prompt, "max_tokens": 200, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
        for line in (line for line in reply.iter_lines() if line.startswith("data: {")):
            tokens += json.loads(line[5:])["choices"][0]["token_ids"]
            if len(tokens) > 5 and worker.expected:
                worker.expected, struck = False, time.monotonic()
                strike()
                assert worker.process.wait(15) == worker.other_host.process.wait(15) == 1
                print(f"{fault}: both hosts had ended after {time.monotonic() - struck:.1f} s")
    if fault == "cut":
        cluster.ip(1, f"route del blackhole {ADDRESSES[0]}")
    assert tokens == greedy_tokens(deep_model, prompt, 200)
    assert not psutil.wait_procs(ranks, 5)[1]
    assert re.search(r"rank [23] on host 1 \(.* at 10.0.0.2\) has ended or is frozen", worker.log())
    assert "Traceback" not in worker.log() + worker.other_host.log()


def test_a_host_must_not_take_its_kv_on_loopback(cluster):
    words = ["both", cluster.model, *sizes(1, 2), "--nnodes", 2, "--master-addr", ADDRESSES[0]]
    host = cluster.start_on(1, "misplaced", *words, "--node-rank", 1)
    host.expected = False
    assert host.process.wait(60) == 1
    assert f"pass --host {ADDRESSES[1]}" in host.log()


def test_the_doctor_measures_a_collective(cluster):
    words = ["doctor", "--nnodes", 2, "--master-addr", ADDRESSES[0], "--node-rank"]
    for doctor in [cluster.start_on(host, "doctor", *words, host) for host in (0, 1)]:
        doctor.expected = False
        assert doctor.process.wait(120) == 0
        print(doctor.log())
        assert re.search(r"ok    host 1 \(.* at 10.0.0.2\): eth0, .* MTU 1500", doctor.log())
        assert re.search(r"ok    all-reduce: right over \w+, [0-9.]+ GB/s", doctor.log())
