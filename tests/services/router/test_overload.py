"""Five times more requests than real workers can serve."""

import asyncio
import random
import statistics
import time

import aiohttp
import psutil
import pytest

from tests.support.cluster import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

LIMIT_SECONDS, RUN_SECONDS, PROMPT_TOKENS, NEW_TOKENS, ROWS = 2, 40, 100, 200, 4


async def ask(session, rng):
    """The status, the time to the first line, and the mean gap between tokens."""
    prompt, sent = rng.choices(range(256), k=PROMPT_TOKENS), time.monotonic()
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": True}
    async with session.post("/v1/completions", json=body) as reply:
        await reply.content.readline()
        first = time.monotonic()
        rest = await reply.content.read()
    assert b"[DONE]" in rest if reply.status == 200 else reply.headers["Retry-After"]
    return reply.status, first - sent, (time.monotonic() - first) / (NEW_TOKENS - 1)


async def test_at_five_times_capacity_waits_and_memory_stay_bounded(tiny_model):
    def memory():
        return psutil.Process(cluster.gateway.pid).memory_info().rss

    rng = random.Random(0)
    with Cluster(tiny_model, ["--max-queue-seconds", LIMIT_SECONDS]) as cluster:
        cluster.add_worker("prefill", "--num-blocks", 256)
        cluster.add_worker("decode", "--num-blocks", 256, "--max-num-seqs", ROWS)
        cluster.wait_ready()
        unlimited = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(cluster.url, connector=unlimited) as session:
            start = time.monotonic()
            burst = await asyncio.gather(*(ask(session, rng) for _ in range(40)))
            served = sum(status == 200 for status, _, _ in burst)  # the rest waited too long
            capacity = served / (time.monotonic() - start)
            unloaded = []
            for _ in range(5):  # full batches, with no queue
                unloaded += await asyncio.gather(*(ask(session, rng) for _ in range(ROWS)))

            tasks, sizes, start = [], [], time.monotonic()
            for number in range(round(5 * capacity * RUN_SECONDS)):
                await asyncio.sleep(start + number / (5 * capacity) - time.monotonic())
                tasks.append(asyncio.create_task(ask(session, rng)))
                if time.monotonic() > start + (len(sizes) + 1) * RUN_SECONDS / 4.1:
                    sizes.append(memory())
            results = await asyncio.gather(*tasks)
        computed = sum(row["prefill_tokens"] for row in cluster.wait_idle())

    admitted = [wait for status, wait, _ in results if status == 200]
    refused = [wait for status, wait, _ in results if status == 429]
    gap = statistics.median(gap for status, _, gap in results if status == 200)
    unloaded_gap = statistics.median(gap for _, _, gap in unloaded)
    early, late = admitted[: len(admitted) // 2], admitted[len(admitted) // 2 :]
    print(
        f"capacity {capacity:.1f} a second; {len(admitted)} admitted, {len(refused)} refused in"
        f" {1e3 * statistics.median(refused):.1f} ms; median first token after"
        f" {statistics.median(early):.1f} s, then {statistics.median(late):.1f} s, at worst"
        f" {max(admitted):.1f} s; gap {1e3 * gap:.2f} ms, unloaded {1e3 * unloaded_gap:.2f};"
        f" the gateway's MiB: {[size >> 20 for size in sizes]}"
    )
    assert len(admitted) + len(refused) == len(results)
    assert len(refused) > len(admitted)
    assert computed == (served + len(unloaded) + len(admitted)) * PROMPT_TOKENS
    # With no admission control it would be in minutes.
    assert statistics.median(late) < 3 * LIMIT_SECONDS
    assert max(admitted) < 4 * LIMIT_SECONDS
    assert gap < 2 * unloaded_gap
    assert sizes[-1] < 1.02 * sizes[0]
