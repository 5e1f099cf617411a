"""A decode worker that turns to `prefill` while it still has an answer."""

import json
import re
import sys

import pytest

from tests.engine.support import DEVICES, random_prompt
from tests.services.worker.support import row_of, tokens_of
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import Cluster, clean_environment, wait_for
from tests.support.oracle import greedy_tokens, reference_logits

# Logs each step's prompt tokens beside answers. The pause lets the answer outlast the change.
WATCHED = """
import time
from baton.engine.scheduling.budget import Chunker

def watched(self, decodes, limit=None, cut=Chunker.cut):
    time.sleep(0.005)
    chunks = list(cut(self, decodes, limit))
    if decodes and chunks:
        print("beside answers:", sum(count for _, count in chunks), flush=True)
    return iter(chunks)

Chunker.cut = watched
import baton.__main__
"""


@pytest.mark.parametrize("device", DEVICES)
def test_it_takes_long_steps_beside_that_answer_and_both_texts_are_right(tmp_path, device):
    model = save_tiny_llama(tmp_path, max_position_embeddings=4096)
    short, long = random_prompt(20, 0), random_prompt(1500, 1)
    flags = ["--device", device, "--dtype", "float32", "--num-blocks", 512, "--threads", 1]
    flags += ["--max-num-batched-tokens", 1024, "--decode-steps", 1, "--speculate", "off"]
    body = {"prompt": short, "max_tokens": 4000, "temperature": 0, "stream": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    with Cluster(model, ["--local-prefill-below", 0]) as cluster:
        other = cluster.add_worker("prefill", *flags)
        words = [sys.executable, "-c", WATCHED, "decode", model, "--redis-url", cluster.redis_url]
        turning = cluster.start("decode", words + flags, clean_environment())

        def roles():
            return {row["pid"]: row["role"] for row in cluster.workers() if row["state"] == "ready"}

        wait_for(lambda: len(roles()) == 2, 120, cluster.logs)
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            events = (json.loads(line[6:]) for line in reply.iter_lines() if "data: {" in line)
            answer = (token for each in events for token in each["choices"][0]["token_ids"])
            tokens = [next(answer), next(answer)]
            for worker, role in (other, "decode"), (turning, "prefill"):
                path = f"/admin/workers/{row_of(cluster, worker)['id']}/role"
                cluster.http.post(path, json={"role": role}).raise_for_status()
            wait_for(lambda: roles() == {other.pid: "decode", turning.pid: "prefill"})
            handed_over = tokens_of(cluster, long, 8)
            so_far = wait_for(
                lambda: (row := row_of(cluster, turning))["prefill_tokens"] >= len(long) and row
            )
            tokens += [next(answer) for _ in range(so_far["generated_tokens"])]
        steps = [int(each) for each in re.findall(r"beside answers: (\d+)", turning.log())]
    assert sum(steps) == len(long)
    assert max(steps) > 512  # a CPU's usual step has 256 tokens
    assert handed_over == greedy_tokens(model, long, 8)
    logits = reference_logits(model, short + tokens)[len(short) - 1 : -1]
    assert (logits.max(-1).values - logits[range(len(tokens)), tokens]).max() < 1e-3
