"""How long routing takes in a large fleet: `python -m benchmarks.routing_speed`.

The router, Redis and the sockets are real. The workers are stand-ins in a second process that
publish blocks and answer pings. A timing runs from the prompt's tokens to the job being sent.
The last line is for a fleet of one prefill and one decode worker.
"""

import asyncio
import contextlib
import multiprocessing
import random
import statistics

import uvloop
from redis import Redis

from baton.proto.sampling import SamplingParams
from baton.services.common.limits import allow_many_connections
from baton.services.common.processes import free_port
from baton.services.common.settings import ClusterSettings
from baton.services.directory.scripts import KEY_PREFIX
from baton.services.router import Router
from tests.services.router.support import Puppet, chain, eventually
from tests.support.cluster import Processes

WORKERS, BLOCKS_EACH, PROMPT_TOKENS, ROUNDS = 256, 4096, 8192, 300


_rng = random.Random(0)


def new_prompt():
    return _rng.choices(range(50_000), k=PROMPT_TOKENS)


CHAT, HOT = new_prompt(), new_prompt()


async def stand_in(url, workers):
    chat, hot = chain(CHAT), chain(HOT)
    async with contextlib.AsyncExitStack() as stack:
        for n in range(workers):
            role = "decode" if n % 2 else "prefill"
            worker = Puppet(url, f"{role}-{_rng.randbytes(4).hex()}", role)
            held = chat[: 100 * (n + 1) if n < 4 else 32] + hot[: 2 * (n + 1)]
            held += [_rng.randbytes(16) for _ in range(BLOCKS_EACH - len(held))]
            worker.publisher.record(dict.fromkeys(held, "device"))
            await stack.enter_async_context(worker)
        await asyncio.Event().wait()


def run_workers(url, workers):
    uvloop.run(stand_in(url, workers))


async def measure(url, workers, cases):
    def blocks():
        return sum(redis.scard(key) for key in held_keys)

    cluster = ClusterSettings(redis_url=url)
    async with Router(
        cluster, config_digest="config", local_prefill_below=None, initial_workers=workers
    ) as router:
        await eventually(lambda: router.ready, seconds=300)
        held_keys = [f"{KEY_PREFIX}held:{view.info.id}" for view in router.workers()]
        with Redis.from_url(url) as redis:
            await eventually(blocks, workers * BLOCKS_EACH)
            memory = redis.info()["used_memory_human"]
            print(f"{blocks():,} blocks of {workers} workers take {memory} in Redis")

        for name, prompt in cases.items():
            times = []
            for _ in range(ROUNDS):
                tokens, params = prompt or new_prompt(), SamplingParams(max_tokens=100)
                async with router.generate(tokens, params, 1) as generation:
                    times.append(1e3 * generation.trace.routing_seconds)
                    # A lookup that failed would be quick.
                    assert not prompt or generation.trace.route.reason != "load"
                await asyncio.sleep(0.01)
            percentiles = statistics.quantiles(times, n=100)
            print(f"{name}: median {percentiles[49]:.2f} ms, p99 {percentiles[98]:.2f} ms")


def run(count, cases):
    with Processes() as processes:
        processes.start_redis(port := free_port())
        url = f"redis://127.0.0.1:{port}"
        spawn = multiprocessing.get_context("spawn")
        workers = spawn.Process(target=run_workers, args=[url, count], daemon=True)
        workers.start()
        uvloop.run(measure(url, count, cases))
        workers.kill()


if __name__ == "__main__":
    allow_many_connections()
    cold = {"no worker holds any of it": None}
    warm = {"all hold its start, and four hold more": CHAT, "each holds a different length": HOT}
    run(WORKERS, cold | warm)
    run(2, {"one pair, which asks the index after sending": None})
