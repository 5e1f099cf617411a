"""How long routing takes in a large fleet: `python -m benchmarks.routing_speed`.

The router, Redis and the sockets are real. The workers are stand-ins in this process that publish
blocks and answer pings. A timing runs from the prompt's tokens to the job being sent.
"""

import asyncio
import contextlib
import random
import statistics
import time

import uvloop
from redis import Redis

from baton.proto.sampling import SamplingParams
from baton.services.launcher.processes import free_port
from baton.services.limits import allow_many_connections
from baton.services.router import Router
from baton.services.settings import ClusterSettings
from tests.router.support import Puppet, chain, eventually
from tests.support.cluster import Processes

WORKERS, BLOCKS_EACH, PROMPT_TOKENS, ROUNDS = 256, 4096, 8192, 500


async def measure(url):
    rng = random.Random(0)
    cold, chat, hot = (rng.choices(range(50_000), k=PROMPT_TOKENS) for _ in range(3))
    chat_chain, hot_chain = chain(chat), chain(hot)
    cluster = ClusterSettings(redis_url=url)
    router = Router(cluster, config_digest="config", local_prefill_below=None, initial_workers=256)
    async with contextlib.AsyncExitStack() as stack:
        for n in range(WORKERS):
            role = "decode" if n % 2 else "prefill"
            worker = Puppet(url, f"{role}-{rng.randbytes(4).hex()}", role)
            held = chat_chain[: 100 * (n + 1) if n < 4 else 32] + hot_chain[: 2 * (n + 1)]
            held += [rng.randbytes(16) for _ in range(BLOCKS_EACH - len(held))]
            worker.publisher.record(dict.fromkeys(held, "device"))
            await stack.enter_async_context(worker)
        await stack.enter_async_context(router)
        await eventually(lambda: router.ready)
        with Redis.from_url(url) as redis:
            blocks = sum(redis.scard(key) for key in redis.keys("baton:1:held:*"))
            print(f"{blocks:,} blocks of {WORKERS} workers in {redis.info()['used_memory_human']}")

        for name, prompt in [
            ("no worker holds any of it", cold),
            ("all hold its start, and four hold more", chat),
            ("each holds a different length", hot),
        ]:
            times = []
            for _ in range(ROUNDS):
                start = time.perf_counter()
                async with router.generate(prompt, SamplingParams(max_tokens=100), 1):
                    times.append(1e3 * (time.perf_counter() - start))
                await asyncio.sleep(0.002)
            percentiles = statistics.quantiles(times, n=100)
            print(f"{name}: median {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms")


if __name__ == "__main__":
    allow_many_connections()
    with Processes() as processes:
        processes.start_redis(port := free_port())
        uvloop.run(measure(f"redis://127.0.0.1:{port}"))
