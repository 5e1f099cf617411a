"""Time to first token by routing, on real workers: `python -m benchmarks.routing_replay TRACE`.

TRACE has the format of the traces that Moonshot AI and Tsinghua University publish with Mooncake
(https://github.com/kvcache-ai/Mooncake, Apache-2.0). It is scaled down: a block has 16 tokens
instead of 512, only some conversations are kept, and time runs faster. The model is a small Llama
with random weights, and every request asks for one token.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from baton.bench.files import read_trace
from tests.support.checkpoints import save_tiny_llama
from tests.support.cluster import Cluster

BLOCK_TOKENS, CONTEXT = 16, 4096
SHAPE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}


async def replay(url, trace, seconds):
    """Each request's time to its token, and its usage."""

    async def ask(request):
        blocks = (random.Random(block).randbytes(BLOCK_TOKENS) for block in request.hash_ids)
        body = {"prompt": list(b"".join(blocks)), "max_tokens": 1}
        due = start + seconds * request.timestamp / trace[-1].timestamp
        await asyncio.sleep(due - time.monotonic())
        async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
            usage = (await reply.json())["usage"]
        return time.monotonic() - due, usage

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.monotonic() + 1
        return await asyncio.gather(*map(ask, trace))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--one-in", type=int, default=20, help="conversations to keep")
    parser.add_argument("--seconds", type=float, default=90, help="that the whole trace takes")
    args = parser.parse_args()

    # All prompts start with the same block, so the second one names the conversation.
    whole = read_trace(args.trace)
    trace = [r for r in whole if random.Random(r.hash_ids[:2][-1]).randrange(args.one_in) == 0]
    distinct = len({block for request in trace for block in request.hash_ids})
    blocks = max(distinct // (4 * args.workers), CONTEXT // BLOCK_TOKENS)
    print(f"{len(trace)} requests in {args.seconds:g} s, {args.workers} workers of {blocks} blocks")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_llama(folder, max_position_embeddings=CONTEXT, **SHAPE)
        for routing in ("round-robin", "ttft"):
            with Cluster(folder, ["--routing", routing, "--max-queue-seconds", 0]) as cluster:
                for _ in range(args.workers):
                    cluster.add_worker("prefill", "--num-blocks", blocks, "--speculate", "off")
                cluster.wait_ready()
                times, usages = zip(
                    *asyncio.run(replay(cluster.url, trace, args.seconds)), strict=True
                )
            cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
            share = cached / sum(usage["prompt_tokens"] for usage in usages)
            cuts = [1e3 * cut for cut in statistics.quantiles(times, n=100)]
            print(
                f"{routing}: {share:.1%} cached; TTFT mean {1e3 * statistics.mean(times):.0f} ms,"
                f" median {cuts[49]:.0f}, p90 {cuts[89]:.0f}, p99 {cuts[98]:.0f}"
            )


if __name__ == "__main__":
    main()
