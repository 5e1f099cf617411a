import asyncio
import contextlib
import random

import pytest
from redis import Redis

from baton.proto.errors import SetupError
from baton.services.common.processes import free_port, python_module
from baton.services.directory import Directory, Publisher, publisher, reader, scripts
from baton.services.launcher import embedded_redis, local_redis
from tests.services.router.support import chain, eventually, worker_info
from tests.support.cluster import Processes

pytestmark = pytest.mark.anyio

PROMPT = chain(range(1600))


@pytest.fixture(autouse=True)
def quick_heartbeats_and_patient_lookups(monkeypatch):
    monkeypatch.setattr(publisher, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(reader, "LOOKUP_SECONDS", 10)


def reading(url):
    return contextlib.aclosing(Directory(url))


async def names(directory):
    return sorted(info.id for info in await directory.workers() or [])


async def holders(directory, *chains):
    await directory.workers()
    return {name: match.tokens for name, match in (await directory.matches(chains)).items()}


async def keys_after_reaping(directory, url):
    await directory.workers()
    with Redis.from_url(url) as redis:
        return redis.keys()


async def join_store_evict_and_leave(url):
    other = chain(range(1600), "other weights")
    async with reading(url) as directory:
        async with Publisher(url, worker_info("a")) as a, Publisher(url, worker_info("b")) as b:
            assert sorted(await directory.workers(), key=str) == list(map(worker_info, "ab"))
            assert await holders(directory, PROMPT) == {}
            a.record(dict.fromkeys(PROMPT, "device"))
            b.record(dict.fromkeys(other[:3], "device"))
            await eventually(lambda: holders(directory, PROMPT, other), {"a": 1600, "b": 48})
            assert await holders(directory, PROMPT[:1], []) == {"a": 16}
            a.record(dict.fromkeys(PROMPT[2:], "host"))
            await eventually(lambda: directory.matches([PROMPT]), {"a": (1600, 32, 0)})
            a.record(dict.fromkeys(PROMPT[:5], "device") | dict.fromkeys(PROMPT[7:], None))
            await eventually(lambda: directory.matches([PROMPT]), {"a": (112, 80, 0)})
            for each in (a, b):
                each.record_disk(dict.fromkeys(PROMPT[:50], True))
            a.record_disk(dict.fromkeys(PROMPT[3:], False))
            both = {"b": (0, 0, 800), "a": (112, 80, 48)}
            await eventually(lambda: directory.matches([PROMPT]), both)
            assert list(await directory.matches([PROMPT])) == ["b", "a"]
        assert await directory.workers() == []
        await eventually(lambda: keys_after_reaping(directory, url), [])


async def test_workers_join_store_evict_and_leave_nothing_behind(redis_url):
    await join_store_evict_and_leave(redis_url)


async def test_the_embedded_redis_runs_the_same_scripts():
    with Processes() as processes:
        port = free_port()
        server = processes.start("fakeredis", [*python_module(embedded_redis.__name__), port])
        local_redis.wait_until_listening(server.process, port)
        await join_store_evict_and_leave(f"redis://127.0.0.1:{port}")


async def test_a_burst_of_lookups_finds_each_workers_longest_match(redis_url):
    rng = random.Random(0)

    def some_chain():  # of two kinds of block, so that chains share prefixes of many lengths
        return chain(t for _ in range(rng.randrange(40)) for t in [int(rng.random() < 0.1)] * 16)

    def some_tiers():
        chains = [some_chain() for _ in range(3)]
        heads = {h: "device" for each in chains for h in each[: rng.randrange(50)]}
        return {h: "host" for each in chains for h in each} | heads

    def match(tiers, prompt):
        found = [tiers[h] for h in prompt if h in tiers]
        return 16 * len(found), 16 * found.count("device")

    held = {f"w{n}": some_tiers() for n in range(12)}
    prompts = [some_chain() for _ in range(300)]
    expected = [
        {name: (*found, 0) for name in held if any(found := match(held[name], prompt))}
        for prompt in prompts
    ]
    async with contextlib.AsyncExitStack() as stack:
        directory = await stack.enter_async_context(reading(redis_url))
        for name, tiers in held.items():
            worker = Publisher(redis_url, worker_info(name))
            worker.record(tiers)
            await stack.enter_async_context(worker)
        abandoned = asyncio.create_task(directory.matches([PROMPT]))
        lookups = asyncio.gather(*(directory.matches([prompt]) for prompt in prompts))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert await lookups == expected


async def test_the_longest_matches_come_first_and_the_rest_are_never_overstated(redis_url):
    held = {f"w{n}": 32 * n for n in range(40, 0, -1)}
    async with contextlib.AsyncExitStack() as stack:
        for name, tokens in held.items():
            worker = Publisher(redis_url, worker_info(name))
            worker.record(dict.fromkeys(PROMPT[: tokens // 16], "device"))
            await stack.enter_async_context(worker)
        directory = await stack.enter_async_context(reading(redis_url))
        found = await holders(directory, PROMPT)
        some = await directory.matches([PROMPT], ["w3", "w12", "w40", "gone"])
    exact = scripts.EXACT_LENGTHS
    assert {"w3", "w12", *list(held)[: exact // 2]} <= set(some) < set(found)
    assert all(some[name].tokens == held[name] for name in list(held)[: exact // 2])
    assert all(0 < match.tokens <= held[name] for name, match in some.items())
    assert list(found.items())[:exact] == list(held.items())[:exact]
    assert all(0 < found[name] <= tokens for name, tokens in held.items())


async def test_a_worker_starts_without_redis_and_republishes_when_it_comes_back_empty():
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with Processes() as processes:
        async with reading(url) as directory, Publisher(url, worker_info("a")) as worker:
            worker.record(dict.fromkeys(PROMPT, "device"))
            assert await directory.workers() is None
            redis = processes.start_redis(port)
            await eventually(lambda: holders(directory, PROMPT), {"a": 1600})

            redis.kill()
            worker.record(dict.fromkeys(PROMPT[50:], None))
            assert await directory.matches([PROMPT]) == {}
            processes.start_redis(port)
            await eventually(lambda: holders(directory, PROMPT), {"a": 800})
            assert await names(directory) == ["a"]


async def test_an_older_snapshot_of_redis_is_corrected_both_ways(redis_url):
    old, new = chain(range(16_000)), chain(range(1, 16_001))
    async with reading(redis_url) as directory, Publisher(redis_url, worker_info("a")) as worker:
        worker.record(dict.fromkeys(old, "device"))
        await eventually(lambda: holders(directory, old), {"a": 16_000})
        with Redis.from_url(redis_url) as redis:
            snapshot = {key: redis.dump(key) for key in redis.scan_iter()}
            worker.record(dict.fromkeys(old[2:], None) | dict.fromkeys(new, "device"))
            await eventually(lambda: holders(directory, new), {"a": 16_000})
            restore = redis.pipeline(transaction=True).flushall()
            for key, value in snapshot.items():
                restore.restore(key, 0, value)
            restore.execute()
        await eventually(lambda: holders(directory, new), {"a": 16_000})
        assert await holders(directory, old) == {"a": 32}


async def test_a_silent_worker_is_reaped_in_batches_and_may_come_back(redis_url, monkeypatch):
    monkeypatch.setattr(publisher, "HEARTBEAT_SECONDS", 60)
    monkeypatch.setattr(publisher, "LEASE_MILLISECONDS", 1)
    monkeypatch.setattr(reader, "REAP_BATCHES", 1)
    hashes = chain(range(16_000))
    worker = Publisher(redis_url, worker_info("a"))
    worker.record(dict.fromkeys(hashes, "device"))
    async with reading(redis_url) as directory, worker:
        await asyncio.sleep(0.01)
        assert await names(directory) == []
        with Redis.from_url(redis_url) as redis:
            assert redis.scard("baton:1:held:a") == len(hashes) - scripts.BATCH_ENTRIES

        monkeypatch.setattr(publisher, "LEASE_MILLISECONDS", 60_000)
        worker.record({hashes[-1]: None})
        await eventually(lambda: holders(directory, hashes), {"a": 16_000 - 16})
        assert await names(directory) == ["a"]


async def test_only_the_first_lookup_waits_for_a_frozen_redis(monkeypatch):
    monkeypatch.setattr(reader, "LOOKUP_SECONDS", 0.5)
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with Processes() as processes:
        redis = processes.start_redis(port)
        async with reading(url) as directory, Publisher(url, worker_info("a")) as worker:
            worker.record(dict.fromkeys(PROMPT, "device"))
            await eventually(lambda: holders(directory, PROMPT), {"a": 1600})
            redis.freeze()
            assert await directory.matches([PROMPT]) == {}
            async with asyncio.timeout(0):
                assert await directory.matches([PROMPT]) == {}
            redis.thaw()
            await eventually(lambda: holders(directory, PROMPT), {"a": 1600})


async def test_an_unreadable_entry_is_skipped_and_logged_once(redis_url, caplog):
    with Redis.from_url(redis_url) as redis:
        redis.zadd("baton:1:leases", {"odd": 2**50})
        redis.hset("baton:1:workers", "odd", '{"id": "odd", "role": "encode"}')
    async with reading(redis_url) as directory, Publisher(redis_url, worker_info("a")):
        assert [await names(directory), await names(directory)] == [["a"], ["a"]]
    assert caplog.text.count("cannot be read") == 1


def test_a_bad_url_names_its_flag():
    with pytest.raises(SetupError, match="--redis-url"):
        Directory("localhost:6379")
