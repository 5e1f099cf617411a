"""Every worker pauses at once, as on a machine that sleeps."""

import asyncio
import time

import pytest

from baton.services.common import link
from baton.services.directory import publisher
from tests.services.router.fleet import living
from tests.services.router.stage import failure, read_all
from tests.services.router.support import eventually
from tests.services.router.test_cluster import complete, new_tokens


@pytest.mark.anyio
async def test_jobs_stay_where_they_are_while_no_worker_answers(stage, monkeypatch):
    monkeypatch.setattr(link, "PAUSE_SECONDS", 60, raising=False)
    prefill, decode = await stage.add("p", "prefill"), await stage.add("d", "decode")
    generations = [await stage.generate(), await stage.generate([7] * 99)]
    running, queued = await decode.next_request(), await decode.next_request()
    await decode.emit(running, 0, [1])
    monkeypatch.setattr(publisher, "LEASE_MILLISECONDS", 0)  # a paused worker cannot renew it
    for worker in (decode, prefill):
        worker.mute = True
        await asyncio.sleep(0.05)
    await eventually(lambda: "ready" in stage.states().values(), False)
    await asyncio.sleep(1)
    for worker in (prefill, decode):
        worker.mute = False
        await asyncio.sleep(0.05)
    await decode.emit(running, 1, [2], finish="stop")
    await decode.emit(queued, 0, [3], finish="stop")
    assert [await read_all(each) for each in generations] == [{0: [1, 2]}, {0: [3]}]
    assert (len(decode.requests), prefill.requests) == (2, [])


@pytest.mark.anyio
async def test_nobody_waits_for_a_last_worker_that_has_died(stage, monkeypatch):
    monkeypatch.setattr(link, "PAUSE_SECONDS", 60, raising=False)
    worker = await stage.add("w", "both")
    generation = await stage.generate()
    await worker.next_request()
    worker.close_socket()
    assert (await failure(generation)).kind == "unavailable"


@pytest.mark.anyio
async def test_a_job_goes_on_at_the_worker_that_wakes(stage, monkeypatch):
    monkeypatch.setattr(link, "PAUSE_SECONDS", 60, raising=False)
    first = await stage.add("first", "both")
    await stage.generate()
    second = await stage.add("second", "both")
    await first.emit(await first.next_request(), 0, [1])
    first.mute = second.mute = True
    await eventually(lambda: "ready" in stage.states().values(), False)
    second.mute = False
    assert (await second.next_request()).output == [1]


def dropped_frames(cluster):
    return sum(row["dropped_frames"] for row in cluster.workers())


@pytest.mark.slow
@pytest.mark.parametrize("others", [(), ("gateway", "redis")], ids=["workers", "everything"])
def test_no_stream_is_lost_when_real_workers_pause_for_7_s(cluster, others):
    prompts = [new_tokens(40) for _ in range(3)]
    expected = [complete(cluster, prompt, 400).choices[0].token_ids for prompt in prompts]
    streams = [complete(cluster, prompt, 400, stream=True) for prompt in prompts]
    dropped, paused = dropped_frames(cluster), living(cluster, "prefill", "decode", *others)
    for service in paused:
        service.freeze()
    time.sleep(7)
    for service in reversed(paused):
        service.thaw()
    tokens = [[t for chunk in stream for t in chunk.choices[0].token_ids] for stream in streams]
    assert tokens == expected
    assert dropped_frames(cluster) == dropped  # nobody took the gateway for a stranger
