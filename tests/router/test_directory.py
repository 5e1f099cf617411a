import asyncio
import contextlib
import random

import pytest
from redis import Redis

from baton.proto.errors import SetupError
from baton.services.directory import Directory, Publisher, publisher, reader, scripts
from baton.services.launcher import local_redis
from baton.services.launcher.processes import free_port, python_module
from tests.router.support import chain, eventually, worker_info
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
    return sorted(info.id for info in await directory.members() or [])


async def holders(directory, *chains):
    await directory.members()
    return await directory.cached_tokens(chains)


async def keys_after_reaping(directory, url):
    await directory.members()
    with Redis.from_url(url) as redis:
        return redis.keys()


async def join_store_evict_and_leave(url):
    other = chain(range(1600), "other weights")
    async with reading(url) as directory:
        async with Publisher(url, worker_info("a")) as a, Publisher(url, worker_info("b")) as b:
            assert sorted(await directory.members(), key=str) == list(map(worker_info, "ab"))
            assert await holders(directory, PROMPT) == {}
            a.record(dict.fromkeys(PROMPT, True))
            b.record(dict.fromkeys(other[:3], True))
            await eventually(lambda: holders(directory, PROMPT, other), {"a": 1600, "b": 48})
            assert await holders(directory, PROMPT[:1], []) == {"a": 16}
            a.record(dict.fromkeys(PROMPT[7:], False))
            await eventually(lambda: holders(directory, PROMPT), {"a": 112})
        assert await directory.members() == []
        await eventually(lambda: keys_after_reaping(directory, url), [])


async def test_workers_join_store_evict_and_leave_nothing_behind(redis_url):
    await join_store_evict_and_leave(redis_url)


async def test_the_embedded_redis_runs_the_same_scripts():
    with Processes() as processes:
        port = free_port()
        server = processes.start("fakeredis", [*python_module(local_redis.__name__), port])
        local_redis.wait_until_listening(server.process, port)
        await join_store_evict_and_leave(f"redis://127.0.0.1:{port}")


async def test_a_burst_of_lookups_finds_each_workers_longest_match(redis_url):
    rng = random.Random(0)

    def some_chain():  # of two kinds of block, so that chains share prefixes of many lengths
        return chain(t for _ in range(rng.randrange(40)) for t in [int(rng.random() < 0.1)] * 16)

    held = {f"w{n}": {h for _ in range(3) for h in some_chain()} for n in range(12)}
    prompts = [some_chain() for _ in range(300)]
    expected = [
        {name: 16 * length for name in held if (length := len(held[name] & set(prompt)))}
        for prompt in prompts
    ]
    async with contextlib.AsyncExitStack() as stack:
        directory = await stack.enter_async_context(reading(redis_url))
        for name, hashes in held.items():
            worker = Publisher(redis_url, worker_info(name))
            worker.record(dict.fromkeys(hashes, True))
            await stack.enter_async_context(worker)
        abandoned = asyncio.create_task(directory.cached_tokens([PROMPT]))
        lookups = asyncio.gather(*(directory.cached_tokens([prompt]) for prompt in prompts))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert await lookups == expected


async def test_a_worker_starts_without_redis_and_republishes_when_it_comes_back_empty():
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with Processes() as processes:
        async with reading(url) as directory, Publisher(url, worker_info("a")) as worker:
            worker.record(dict.fromkeys(PROMPT, True))
            assert await directory.members() is None
            redis = processes.start_redis(port)
            await eventually(lambda: holders(directory, PROMPT), {"a": 1600})

            redis.kill()
            worker.record(dict.fromkeys(PROMPT[50:], False))
            assert await directory.cached_tokens([PROMPT]) == {}
            processes.start_redis(port)
            await eventually(lambda: holders(directory, PROMPT), {"a": 800})
            assert await names(directory) == ["a"]


async def test_an_older_snapshot_of_redis_is_corrected_both_ways(redis_url):
    old, new = chain(range(16_000)), chain(range(1, 16_001))
    async with reading(redis_url) as directory, Publisher(redis_url, worker_info("a")) as worker:
        worker.record(dict.fromkeys(old, True))
        await eventually(lambda: holders(directory, old), {"a": 16_000})
        with Redis.from_url(redis_url) as redis:
            snapshot = {key: redis.dump(key) for key in redis.scan_iter()}
            worker.record(dict.fromkeys(old[2:], False) | dict.fromkeys(new, True))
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
    worker.record(dict.fromkeys(hashes, True))
    async with reading(redis_url) as directory, worker:
        await asyncio.sleep(0.01)
        assert await names(directory) == []
        with Redis.from_url(redis_url) as redis:
            assert redis.scard("baton:1:held:a") == len(hashes) - scripts.BATCH_HASHES

        monkeypatch.setattr(publisher, "LEASE_MILLISECONDS", 60_000)
        worker.record({hashes[-1]: False})
        await eventually(lambda: holders(directory, hashes), {"a": 16_000 - 16})
        assert await names(directory) == ["a"]


async def test_only_the_first_lookup_waits_for_a_frozen_redis(monkeypatch):
    monkeypatch.setattr(reader, "LOOKUP_SECONDS", 0.5)
    port = free_port()
    url = f"redis://127.0.0.1:{port}"
    with Processes() as processes:
        redis = processes.start_redis(port)
        async with reading(url) as directory, Publisher(url, worker_info("a")) as worker:
            worker.record(dict.fromkeys(PROMPT, True))
            await eventually(lambda: holders(directory, PROMPT), {"a": 1600})
            redis.freeze()
            assert await directory.cached_tokens([PROMPT]) == {}
            async with asyncio.timeout(0):
                assert await directory.cached_tokens([PROMPT]) == {}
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
