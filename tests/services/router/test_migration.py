"""Requests leaving a draining worker, with each race played out by scripted workers."""

import asyncio
import itertools

import pytest

from baton.proto.control import Cancel, Load
from baton.services.router import generation as generation_module
from tests.services.router.stage import read_all
from tests.services.router.support import eventually

pytestmark = pytest.mark.anyio


async def draining(stage, n=1, **new_fields):
    """The old worker has given tokens 1 and 2 of each choice, the last while draining."""
    old = await stage.add("old", "both")
    generation = await stage.generate(n=n)
    new = await stage.add("new", "prefill", **new_fields)
    request = await old.next_request()
    await stage.router.drain("old")
    for position in (0, 1):
        for choice in range(n):
            await old.emit(request, position, [position + 1], choice)
    return generation, old, request, new


async def test_each_choice_moves_and_the_old_worker_is_let_go_only_then(stage):
    generation, old, request, new = await draining(stage, n=2)
    moves = [await new.next_request() for _ in range(2)]
    for choice, move in enumerate(moves):
        assert (move.choices, move.output) == ((choice,), [1, 2])
        assert (move.source, move.prefix_from) == (None, old.info.address)
        await old.emit(request, 2, [99], choice)
    await asyncio.sleep(0.05)
    assert old.cancels == []
    for choice, move in enumerate(moves):
        await new.emit(move, 2, [3], choice)
        await eventually(lambda: len(old.cancels), choice + 1)
        await old.emit(request, 3, [98], choice)
        await new.emit(move, 3, [4], choice, finish="stop")
    assert await read_all(generation) == {0: [1, 2, 3, 4], 1: [1, 2, 3, 4]}
    assert old.cancels == [Cancel(request.job, 0), Cancel(request.job)]
    assert (generation.trace.migrations, generation.trace.failovers) == (2, 0)


async def test_moving_choices_keep_to_three_workers(stage):
    old = await stage.add("old", "both")
    await stage.generate(n=6)
    others = [await stage.add(f"w{n}", "both") for n in range(5)]
    request = await old.next_request()
    await stage.router.drain("old")
    for position, choice in itertools.product(range(2), range(6)):
        await old.emit(request, position, [1], choice)
    await eventually(lambda: sorted(len(worker.requests) for worker in others), [0, 0, 2, 2, 2])


@pytest.mark.parametrize("how", ["outrun", "refused", "late"])
async def test_a_move_that_comes_to_nothing_loses_no_token(stage, monkeypatch, how):
    if how == "late":
        monkeypatch.setattr(generation_module, "MIGRATION_SECONDS", 0)
    generation, old, request, new = await draining(stage)
    move = await new.next_request()
    assert move.admitted
    await old.emit(request, 2, [3])
    if how == "refused":
        await new.end(move, "busy")
    tokens = []
    while how != "outrun" and len(tokens) < 3:
        tokens += [t for out in await asyncio.wait_for(anext(generation), 5) for t in out.tokens]
    await old.emit(request, 3, [4], finish="stop")
    tokens += [token async for outputs in generation for out in outputs for token in out.tokens]
    assert (tokens, generation.trace.migrations, len(new.requests)) == ([1, 2, 3, 4], 0, 1)
    if how != "refused":
        await eventually(lambda: new.cancels, [Cancel(move.job)])


async def test_a_move_goes_on_when_the_old_worker_dies_under_it(stage):
    generation, old, request, new = await draining(stage)
    move = await new.next_request()
    await old.emit(request, 2, [99])
    old.mute = True
    await eventually(lambda: stage.states()["old"], "unreachable")
    await new.emit(move, 2, [3], finish="stop")
    assert (await read_all(generation), len(new.requests)) == ({0: [1, 2, 3]}, 1)


async def test_stopping_a_moving_choice_cancels_it_at_both_ends(stage):
    generation, old, request, new = await draining(stage)
    move = await new.next_request()
    generation.stop(0)
    await eventually(lambda: old.cancels + new.cancels, [Cancel(request.job), Cancel(move.job)])


@pytest.mark.parametrize(
    "unfit",
    [
        {"fingerprint": "other"},
        {"max_model_len": 329},
        {"load": Load(blocks_total=21)},
        {"load": Load(blocks_total=999, running=4), "capacity": {"rows": 4}},
        {"capacity": {"rows": 4, "queue": 1}},
    ],
)
async def test_what_fits_nowhere_finishes_in_place(stage, unfit):
    generation, old, request, new = await draining(stage, **unfit)
    await old.emit(request, 2, [3], finish="stop")
    assert await read_all(generation) == {0: [1, 2, 3]}
    await asyncio.sleep(0.05)
    assert new.requests == []
