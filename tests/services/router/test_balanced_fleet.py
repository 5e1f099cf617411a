"""Four real workers under `--balance-roles`, while the load shifts from prompts to answers."""

import contextlib
import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import Cluster, wait_for
from tests.support.scripted import baton

pytestmark = pytest.mark.slow

# Large enough that a step with a prompt takes many times as long as one without.
SIZES = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 3}
ROWS = 6


def ask(cluster, prompt, output):
    """Streams a request that no cache holds, and checks that every token came."""
    body = {"prompt": random.choices(range(256), k=prompt), "max_tokens": output, "stream": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
        assert reply.status_code == 200
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    choices = [choice for event in events for choice in event["choices"]]
    assert sum(len(choice["token_ids"]) for choice in choices) == output
    assert choices[-1]["finish_reason"] == "length"


@contextlib.contextmanager
def clients(cluster, *lengths):
    """A client for each pair of lengths asks again and again, until the block ends."""
    done = threading.Event()

    def client(prompt, output):
        while not done.is_set():
            ask(cluster, prompt, output)

    with ThreadPoolExecutor(len(lengths)) as pool:
        futures = [pool.submit(client, *each) for each in lengths]
        try:
            yield
        finally:
            done.set()
    for future in futures:
        future.result()


def test_the_roles_follow_a_shift_and_no_request_is_lost(tmp_path):
    model = save_tiny_llama(tmp_path, max_position_embeddings=2048, **SIZES)
    with Cluster(model) as cluster:
        for _ in range(4):
            cluster.add_worker("both", "--speculate", "off", "--max-num-seqs", ROWS)
        cluster.wait_ready()
        # The objectives suit this host: a `both` worker's least chunk, half of this, is too long.
        with clients(cluster, (768, 8), (768, 8), (16, 50)):
            time.sleep(5)
        rates = [row["prefill_rate"] for row in cluster.wait_idle() if row["prefill_tokens"] > 700]
        chunk_ms = 1000 * 256 * len(rates) / sum(rates)
        objectives = "--max-gap-ms", 0.4 * chunk_ms, "--max-ttft-ms", 30 * chunk_ms
        cluster.restart_gateway("--balance-roles", *objectives)
        cluster.wait_ready()

        def prefill_workers():
            time.sleep(0.3)
            return [row["role"] for row in cluster.workers()].count("prefill")

        with clients(cluster, (768, 8), (768, 8), (16, 150), (16, 150)):
            wait_for(lambda: prefill_workers() >= 2, 90, cluster.gateway.log)
            time.sleep(3)
        with clients(cluster, *[(16, 100)] * (3 * ROWS)):
            wait_for(lambda: prefill_workers() <= 1, 90, cluster.gateway.log)
            time.sleep(2)

        changes = re.findall("changing to .*", cluster.gateway.log())
        print(f"a chunk takes {chunk_ms:.0f} ms", *changes, sep="\n")
        assert len(changes) >= 2
        assert all("of requests met the objectives" in change for change in changes)
        assert any(row["kv_bytes_received"] for row in cluster.wait_idle())
        metrics = cluster.http.get("/metrics").text
        assert float(re.search(r"^baton:workers_needed{.*} (\S+)", metrics, re.MULTILINE)[1]) >= 1
        assert re.search(r"^baton:failovers_total{.*} 0.0$", metrics, re.MULTILINE)

        lengths = "--input-tokens", 200, "--output-tokens", 20, "--requests", 30, "--rate", 1
        planned = baton("plan", "--url", cluster.url, *lengths, *objectives).stdout
        assert "4 workers like those at" in planned
        assert "Recommended" in planned
