"""Where lost jobs go, and how many workers one request can cost, with scripted workers."""

import asyncio

import pytest

from baton.proto.control import Cancel, Load
from baton.services.router import Admission
from tests.services.router.stage import PROMPT, failure, read_all
from tests.services.router.support import eventually

pytestmark = pytest.mark.anyio


async def test_all_choices_of_a_lost_job_go_to_one_replacement_each_time(stage):
    first = await stage.add("first", "both")
    generation = await stage.generate(n=6)
    others = [await stage.add(f"w{n}", "both") for n in range(5)]
    request = await first.next_request()
    for choice in range(6):
        await first.emit(request, 0, [choice], choice)
    first.mute = True
    for expected in ([0, 0, 0, 0, 6], [0, 0, 0, 6, 6]):
        await eventually(lambda: sorted(len(worker.requests) for worker in others), expected)
        for worker in others:
            worker.mute = bool(worker.requests)
    assert (await failure(generation)).kind == "unavailable"
    assert list(stage.states().values()).count("ready") == 3


@pytest.mark.parametrize(
    ("first_to_die", "prompts"), [("source", 1), ("worker", 1), ("source", 8), ("worker", 8)]
)
async def test_a_request_that_kills_whoever_gets_it_leaves_one_of_four(
    stage, first_to_die, prompts
):
    roles = {"p1": "prefill", "p2": "prefill", "d1": "decode", "d2": "decode"}
    fleet = [await stage.add(name, role) for name, role in roles.items()]
    by_address = {worker.info.address: worker for worker in fleet}

    async def poison(worker):
        while True:
            source = by_address.get((await worker.next_request()).source, worker)
            for victim in (source, worker) if first_to_die == "source" else (worker, source):
                victim.mute = True
                await asyncio.sleep(0.25)

    tasks = [asyncio.create_task(poison(worker)) for worker in fleet]
    admission = Admission()
    for generation in [await stage.generate([n] * 99, admission=admission) for n in range(prompts)]:
        assert (await failure(generation)).kind == "unavailable"
    for task in tasks:
        task.cancel()
    (survivor,) = (worker for worker in fleet if not worker.mute)
    assert survivor.requests == []
    assert survivor.info.address not in {r.source for worker in fleet for r in worker.requests}


async def test_a_batch_keeps_to_three_of_many_workers_and_outlives_one(stage):
    roles = ["prefill", "decode"] * 20
    fleet = [await stage.add(f"w{n}", role, wait=False) for n, role in enumerate(roles)]
    await eventually(lambda: list(stage.states().values()), ["ready"] * 40)
    admission = Admission()
    batch = [await stage.generate([n] * 99, admission=admission) for n in range(10)]
    await eventually(lambda: sorted(len(worker.requests) for worker in fleet)[-3:], [0, 5, 5])
    lost, kept = (worker for worker in fleet if worker.requests)
    lost.state = "stalled"
    for _ in batch:
        await kept.emit(await kept.next_request(), 0, [1], finish="stop")
    assert [await read_all(generation) for generation in batch] == [{0: [1]}] * 10
    (source,) = {request.source for request in lost.requests + kept.requests}
    assert source is not None


async def test_a_batch_goes_beyond_three_workers_for_a_longer_context(stage):
    admission, short = Admission(), []
    for n in range(3):
        short.append(await stage.add(f"w{n}", "both", max_model_len=100))
        await stage.generate([n] * 50, admission=admission)
    await eventually(lambda: [len(worker.requests) for worker in short], [1, 1, 1])
    long = await stage.add("long", "both")
    await stage.generate(admission=admission)
    await long.next_request()


@pytest.mark.parametrize("fault", ["mute", "stalled", "draining"])
async def test_a_queued_job_gets_another_source(stage, fault):
    old, decode = await stage.add("old", "prefill"), await stage.add("d", "decode")
    generation = await stage.generate()
    new = await stage.add("new", "prefill")
    request = await decode.next_request()
    if fault == "mute":
        old.mute = True
    else:
        old.state = fault
    if fault == "draining":  # only the worker knows whether it has begun to fetch
        await eventually(lambda: request.job in decode.recalls)
        assert decode.cancels == []
        await decode.end(request, "recalled")
    retry = await decode.next_request()
    assert retry.source == new.info.address
    assert decode.cancels == ([] if fault == "draining" else [Cancel(request.job)])
    await decode.emit(retry, 0, [1], finish="stop")
    assert await read_all(generation) == {0: [1]}
    assert generation.trace.failovers == (fault != "draining")


async def test_a_stream_keeps_its_weights_while_any_worker_has_them(stage):
    first = await stage.add("first", "both")
    await stage.generate()
    other = await stage.add("other", "both", fingerprint="other")
    same = await stage.add("same", "both", load=Load(blocks_total=10_000, running=99))
    request = await first.next_request()
    await first.emit(request, 0, [1])
    await first.end(request, "lost")
    await same.end(await same.next_request(), "lost")
    assert (await other.next_request()).output == [1]


async def test_with_no_context_long_enough_left_the_answers_end_early(stage):
    long = await stage.add("long", "both")
    short = await stage.add("short", "both", max_model_len=len(PROMPT) + 3)
    generation = await stage.generate(n=2)
    request = await long.next_request()
    await long.emit(request, 0, [1])
    await long.emit(request, 0, [1, 2, 3], choice=1)
    long.mute = True
    retry = await short.next_request()
    assert (retry.choices, retry.params.max_tokens) == ((0,), 3)
    await short.emit(retry, 1, [2, 3], finish="length")
    ends = [(o.choice, o.position, o.finish) async for each in generation for o in each if o.finish]
    assert ends == [(1, 3, "length"), (0, 1, "length")]


async def test_a_batch_that_lost_its_source_still_leaves_draining_workers(stage):
    source = await stage.add("p", "prefill")
    old = [await stage.add(name, "decode") for name in ("d1", "d2")]
    admission = Admission()
    for n, worker in enumerate(old):
        await stage.generate([n] * 99, admission=admission)
        await worker.next_request()
    new, source.mute = await stage.add("d3", "decode"), True
    requests = [await worker.next_request() for worker in old]
    for worker in old:
        worker.state = "draining"
    await eventually(lambda: list(stage.states().values()).count("draining"), 2)
    for worker, request in zip(old, requests, strict=True):
        for position in range(2):
            await worker.emit(request, position, [1])
    await eventually(lambda: len(new.requests), 2, seconds=3)


async def test_a_large_fleet_finds_its_one_ready_source(stage):
    sources = [await stage.add(f"p{n}", "prefill", wait=False) for n in range(16)]
    for source in sources[1:]:
        source.state = "draining"
    await stage.add("d", "decode")
    await eventually(lambda: sorted(stage.states().values()), ["draining"] * 15 + ["ready"] * 2)
    for n in range(20):
        assert (await stage.generate([n] * 99)).trace.route.source == "p0"
