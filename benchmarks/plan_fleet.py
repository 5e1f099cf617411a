"""`baton plan`'s simulation against a real prefill and decode worker on a CPU.

    python -m benchmarks.plan_fleet [MODEL]

The simulation takes the rates that the workers have measured, as `baton plan --url` does. Then both
serve the same random arrivals, and hand every prompt over. So this checks those rates, queueing and
the hand-over, and says nothing about a GPU's step times. It needs two idle cores.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time

import aiohttp

from baton.bench.driver import Sample
from baton.bench.files import TracedRequest
from baton.bench.results import summarize
from baton.bench.settings import Level, Objectives
from baton.engine.scheduling.step_meter import StepSize
from baton.plan.options import measured_worker
from baton.plan.replay import Simulation
from baton.services.router.policy import Policy
from benchmarks.plan_check import poisson
from tests.support.checkpoints import SMOL_135M
from tests.support.cluster import Cluster

PROMPTS, NEW_TOKENS, STEP_TOKENS = (128, 128, 256, 512), 32, 512
BATCHES, LOADS = (1, 2, 4, 8), (0.4, 0.8)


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


def exercise(cluster):
    """Sends steps of many sizes, for the workers to measure."""
    for count, tokens in itertools.product(BATCHES, (16, max(PROMPTS) // 2)):
        asyncio.run(serve(cluster.url, [TracedRequest(0, tokens, NEW_TOKENS, [])] * count))
    for tokens in PROMPTS:
        asyncio.run(serve(cluster.url, [TracedRequest(0, tokens, 2, [])]))
    cluster.wait_idle()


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
        exercise(cluster)
        worker = measured_worker(cluster.url, None)
        lengths = random.Random(0).choices(PROMPTS, k=args.requests)
        seconds = statistics.mean(
            worker.step_seconds([StepSize(0, 0, n, n * n / 2)]) for n in lengths
        )
        for load in LOADS:  # the share of the time in which the prefill worker has work
            times = poisson(load / seconds)
            trace = [TracedRequest(next(times), tokens, NEW_TOKENS, []) for tokens in lengths]
            simulated = Simulation(worker, ["prefill", "decode"], policy=Policy("ttft", 0)).run(
                trace
            )
            compare(load, asyncio.run(serve(cluster.url, trace)), simulated)


if __name__ == "__main__":
    main()
