"""Times the router against a real Redis: `python -m tests.router.measure`. Not a test."""

import asyncio
import contextlib
import random
import statistics
import time

import uvloop
from redis import Redis

from baton.proto.control import Output, Report
from baton.proto.sampling import SamplingParams
from baton.services.directory import Directory, Publisher
from baton.services.launcher.processes import free_port
from baton.services.router import Router
from baton.services.router.policy import Candidate, Demand, choose_route
from baton.services.settings import ClusterSettings
from tests.router.support import Puppet, chain, eventually, worker_info
from tests.support.cluster import Processes

WORKERS, BLOCKS_EACH, PROMPT_TOKENS, ROUNDS = 256, 4096, 8192, 300


async def show(name, action):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        if asyncio.iscoroutine(result := action()):
            await result
        times.append(time.perf_counter() - start)
    print(f"{name}: {statistics.median(times) * 1e3:.2f} ms")


async def measure_routing(url):
    rng = random.Random(0)
    cold, chat, hot = (rng.choices(range(50_000), k=PROMPT_TOKENS) for _ in range(3))
    cold_chain, chat_chain, hot_chain = map(chain, (cold, chat, hot))
    infos = [
        worker_info(rng.randbytes(6).hex(), "decode" if n % 2 else "prefill")
        for n in range(WORKERS)
    ]
    async with contextlib.AsyncExitStack() as stack:
        for n, info in enumerate(infos):
            held = chat_chain[: 100 * (n + 1) if n < 4 else 32] + hot_chain[: 2 * (n + 1)]
            held += [rng.randbytes(16) for _ in range(BLOCKS_EACH - len(held))]
            publisher = Publisher(url, info)
            publisher.record(dict.fromkeys(held, True))
            await stack.enter_async_context(publisher)
        directory = await stack.enter_async_context(contextlib.aclosing(Directory(url)))
        with Redis.from_url(url) as redis:
            print(f"{redis.dbsize()} keys in {redis.info()['used_memory_human']}")
        assert len(await directory.cached_tokens([chat_chain])) == WORKERS

        await show("hashing", lambda: chain(cold))
        await show("lookup, held by none", lambda: directory.cached_tokens([cold_chain]))
        await show("lookup, 5 lengths", lambda: directory.cached_tokens([chat_chain]))
        await show("lookup, 256 lengths", lambda: directory.cached_tokens([hot_chain]))
    candidates = [Candidate(info=info, queued_tokens=rng.randrange(9999)) for info in infos]
    demand = Demand(tokens=PROMPT_TOKENS, new_tokens=100)
    await show("policy", lambda: choose_route(demand, candidates))


async def measure_tokens(url, streams=256, steps=400):
    """From a decoded report to the readers of `streams` generations."""
    router = Router(
        ClusterSettings(redis_url=url), config_digest="config", local_prefill_below=0,
        initial_workers=1,
    )  # fmt: skip

    async def read():
        async with router.generate([1], SamplingParams(max_tokens=steps), 1) as generation:
            async for _ in generation:
                pass

    async with Puppet(url, "w", "both") as worker, router:
        await eventually(lambda: router.ready)
        readers = asyncio.gather(*(read() for _ in range(streams)))
        await eventually(lambda: len(worker.requests), streams)
        link = router._fleet.members["w"].link
        start = time.process_time()
        for step in range(steps):
            finish = "length" if step == steps - 1 else None
            link._deliver(Report([Output(r.job, 0, step, [5], finish) for r in worker.requests]))
            await asyncio.sleep(0)
        await readers
        print(f"a token: {(time.process_time() - start) / streams / steps * 1e6:.1f} µs")


if __name__ == "__main__":
    for measure in (measure_tokens, measure_routing):
        with Processes() as processes:
            processes.start_redis(port := free_port())
            uvloop.run(measure(f"redis://127.0.0.1:{port}"))
