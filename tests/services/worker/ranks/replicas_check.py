"""Two replicas of two ranks in two network namespaces. `test_replicas.py` runs this file."""

import asyncio
import contextlib

import pytest

from tests.engine.support import random_prompt, request
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.worker import support
from tests.services.worker.ranks.test_replicas import DP_EP, SMALL, TP
from tests.support.two_hosts import TwoHosts


async def serve(model, *jobs):
    """Runs (replica, source, prompt length, reply length) at once, and checks every logprob."""
    async with contextlib.AsyncExitStack() as stack:
        started = []
        for replica, source, length, reply in jobs:
            client = await stack.enter_async_context(support.Client(replica, source))
            prompt = random_prompt(length, length)
            client.submit(request(prompt, reply, logprobs=0, prompt_logprobs=0))
            started.append((client, prompt))
        assert [(await client.result()).error for client, _ in started] == [None] * len(jobs)
    for client, prompt in started:
        scores = client.outputs[0].prompt_logprobs
        scores += [each for output in client.outputs for each in output.logprobs]
        assert_logprobs_match(model, prompt, client.tokens, [each.value for each in scores])


@pytest.mark.parametrize("case", ["deepseek_v3", "qwen3_moe"])
def test_very_uneven_load_gives_the_logprobs_of_transformers(tmp_path, monkeypatch, case):
    model = save_random(tmp_path, config_of(case, num_hidden_layers=3))
    with TwoHosts(model) as cluster:
        monkeypatch.setattr(support, "default_secret", lambda: cluster._secret)
        first = cluster.add_worker("both", TP, 2, *DP_EP, *SMALL)
        cluster.wait_ready()
        second = first.other_host
        crowd = [(first, None, length, 16) for length in (300, 1, 170, 64, 9, 120, 33, 65, 200, 5)]
        asyncio.run(serve(model, *crowd, (second, None, 2, 2)))
        tokens = sorted(row["prefill_tokens"] for row in cluster.wait_idle())
        assert tokens == [2, sum(job[2] for job in crowd)]
        asyncio.run(serve(model, (second, None, 150, 12)))  # now the first has nothing to do
        asyncio.run(serve(model, (second, first, 90, 8), (first, second, 70, 8)))  # hand-overs
        assert all(row["kv_bytes_received"] for row in cluster.wait_idle())
