"""`baton plan`'s simulation against a real prefill and decode worker on a CPU.

    python -m benchmarks.plan_fleet [MODEL]

The simulated card's step times are fitted to requests that each had the fleet to themselves. Then
both serve the same random arrivals, and hand every prompt over. So this checks queueing, batching
and the hand-over, and says nothing about the H100's step times. It needs two idle cores.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from dataclasses import replace
from itertools import pairwise

import aiohttp
from transformers import AutoConfig

from baton.bench.driver import Sample
from baton.bench.files import TracedRequest
from baton.bench.results import summarize
from baton.bench.settings import Level, Objectives
from baton.engine.speculation.costs import Curve
from baton.plan import card
from baton.plan.replay import replay
from baton.services.router.policy import Policy
from benchmarks.plan_check import poisson
from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import Cluster

PROMPTS, NEW_TOKENS, STEP_TOKENS = (128, 128, 256, 512), 32, 512
BATCHES, LOADS = (1, 2, 4, 8, 16), (0.4, 0.8)


async def serve(url, trace):
    async def ask(request):
        prompt = random.choices(range(256), k=request.input_length)
        body = {"prompt": prompt, "max_tokens": request.output_length, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
        await asyncio.sleep(start + request.timestamp / 1000 - time.perf_counter())
        sample = Sample(time.perf_counter(), request.output_length)
        async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    sample.arrivals += [time.perf_counter()] * len(choice["token_ids"])
        sample.ended = time.perf_counter()
        return sample

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        return await asyncio.gather(*map(ask, trace))


def fit_card(cluster):
    """Makes the simulated card like these workers. Gives the time of a prompt, and the link."""

    def at_once(count, tokens, new_tokens):
        return asyncio.run(serve(cluster.url, [TracedRequest(0, tokens, new_tokens, [])] * count))

    def prompt_seconds(tokens):
        return statistics.median(
            s.ended - s.sent for _ in range(3) for s in at_once(1, tokens, new_tokens=1)
        )

    def decode_seconds(rows):
        samples = at_once(rows, 16, NEW_TOKENS + 2 * rows)
        begin, end = max(s.arrivals[1] for s in samples), min(s.ended for s in samples)
        whole = [at for at in samples[0].arrivals if begin <= at <= end]
        return statistics.median(later - earlier for earlier, later in pairwise(whole))

    at_once(2, 256, 4)  # to warm up
    prompt = Curve({tokens: prompt_seconds(tokens) for tokens in (32, *set(PROMPTS))})
    decode = Curve({rows: decode_seconds(rows) for rows in BATCHES})

    def step_seconds(spans):
        tokens = sum(span.count for span in spans)
        return float(decode(tokens) if tokens == len(spans) else prompt(tokens))

    at_once(1, 256, 4)  # to time the link
    (route,) = (each for row in cluster.wait_idle() for each in row["kv_routes"].values())
    card.step_seconds, card.PREFILL_RATE = step_seconds, STEP_TOKENS / float(prompt(STEP_TOKENS))
    card.BUDGET = replace(card.BUDGET, tokens=STEP_TOKENS, tokens_beside_decodes=STEP_TOKENS)
    card.ROWS, card.KV_BYTES_A_TOKEN = 32, kv_bytes_a_token(cluster.model)
    return prompt, 8 * route["bytes_per_s"] / 1e9


def kv_bytes_a_token(model):
    config = AutoConfig.from_pretrained(model)
    return 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


def compare(load, real, simulated):
    runs = [summarize(Level("speed", 1), each, Objectives()) for each in (simulated, real)]
    for name in ("ttft_ms", "tpot_ms", "gap_ms", "latency_ms"):
        for cut in ("p50", "p99"):
            guess, fact = (getattr(getattr(run, name), cut) for run in runs)
            error = guess / fact - 1
            print(f"{load:.0%} {name} {cut}: simulated {guess:.0f}, real {fact:.0f}, {error:+.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL_135M)
    parser.add_argument("--requests", type=int, default=40, help="at each load")
    args = parser.parse_args()
    with Cluster(args.model, ["--max-queue-seconds", 0]) as cluster:
        for role in ("prefill", "decode"):
            cluster.add_worker(role, "--speculate", "off", "--max-num-batched-tokens", STEP_TOKENS)
        cluster.wait_ready()
        prompt_seconds, link_gbps = fit_card(cluster)
        lengths = random.Random(0).choices(PROMPTS, k=args.requests)
        for load in LOADS:  # the share of the time in which the prefill worker has work
            times = poisson(load / float(prompt_seconds(lengths).mean()))
            trace = [TracedRequest(next(times), tokens, NEW_TOKENS, []) for tokens in lengths]
            simulated = replay(trace, ["prefill", "decode"], 1, link_gbps, Policy("ttft", 0))
            compare(load, asyncio.run(serve(cluster.url, trace)), simulated)


if __name__ == "__main__":
    main()
