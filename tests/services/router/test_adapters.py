"""Routing of adapters and embeddings, with scripted workers."""

import asyncio

import pytest

from baton.proto.sampling import Adapter
from baton.services.router import ServingError
from tests.services.router.stage import failure
from tests.services.router.support import eventually

pytestmark = pytest.mark.anyio

ADAPTER = Adapter("acme/poet", "commit", "poet")
ABLE, LOADED = {"adapters": ["other"]}, {"adapters": ["other", "poet"]}


async def test_both_roles_prefer_a_worker_with_the_adapter_until_it_is_busy(stage):
    workers = {
        name: await stage.add(name, role, capacity=status)
        for role in ("prefill", "decode")
        for name, status in [(role, {}), (f"able {role}", ABLE), (f"loaded {role}", LOADED)]
    }
    for n in range(4):
        await stage.generate([n] * 20, adapter=ADAPTER)
        request = await workers["loaded decode"].next_request()
        assert request.source == workers["loaded prefill"].info.address
    for n in range(36):
        await stage.generate([n] * 600, adapter=ADAPTER)
    await eventually(lambda: sum(len(worker.requests) for worker in workers.values()), 40)
    assert workers["able decode"].requests
    assert not workers["decode"].requests
    sources = {request.source for worker in workers.values() for request in worker.requests}
    assert sources == {workers[f"{each} prefill"].info.address for each in ("able", "loaded")}


async def test_the_one_with_the_adapter_is_found_in_a_large_fleet(stage):
    workers = [
        await stage.add(f"w{n}", "both", wait=False, capacity=LOADED if n == 7 else ABLE)
        for n in range(30)
    ]
    await eventually(lambda: list(stage.states().values()), ["ready"] * 30)
    for n in range(5):
        await stage.generate([n], adapter=ADAPTER)
    await eventually(lambda: len(workers[7].requests), 5)


async def test_an_adapter_never_goes_to_a_worker_that_serves_none(stage):
    plain = await stage.add("plain", "both")
    with pytest.raises(ServingError, match="--enable-lora") as refusal:
        await stage.generate(adapter=ADAPTER)
    able = await stage.add("able", "both", capacity=ABLE)
    generation = await stage.generate(adapter=ADAPTER)
    request = await able.next_request()
    await stage.router.drain("able")
    for position in range(3):
        await able.emit(request, position, [1])
    await able.end(request, "lost")
    assert (refusal.value.kind, (await failure(generation)).kind) == ("invalid", "unavailable")
    assert plain.requests == []


async def test_an_admin_job_reaches_every_able_worker_and_reports_a_complaint(stage):
    plain = await stage.add("plain", "both")
    with pytest.raises(ServingError, match="--enable-lora"):
        await stage.router.broadcast_command("load-adapter", ADAPTER)
    good, bad = [await stage.add(name, "both", capacity=ABLE) for name in ("good", "bad")]
    bad.refusal = "invalid"
    loading = asyncio.create_task(stage.router.broadcast_command("load-adapter", ADAPTER))
    action = await good.next_request()
    await bad.next_request()
    assert (action.command, action.adapter, loading.done()) == ("load-adapter", ADAPTER, False)
    await good.end(action)
    with pytest.raises(ServingError, match="bad says invalid"):
        await loading
    assert plain.requests == []


async def test_an_embedding_comes_from_a_prefill_worker_alone(stage):
    prefill, decode = await stage.add("p", "prefill"), await stage.add("d", "decode")
    generation = await stage.generate(embed=True)
    request = await prefill.next_request()
    assert (request.source, request.params.max_tokens, decode.requests) == (None, 1, [])
    await prefill.emit(request, 0, [1], finish="length", embedding=b"four")
    assert [output.embedding for output in await anext(generation)] == [b"four"]
