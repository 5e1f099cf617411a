"""A fleet serves one checkpoint at a time, and an answer never has two."""

import asyncio

import pytest
import redis

from baton.services.router import Admission, election
from baton.services.router.router import POLL_SECONDS
from tests.services.router.stage import Stage, failure, read_all
from tests.services.router.support import eventually

pytestmark = pytest.mark.anyio


async def add(stage, name, weights, state="ready", **fields):
    puppet = await stage.add(name, "both", False, weights=weights, fingerprint=weights, **fields)
    await eventually(lambda: stage.states().get(name), state)
    return puppet


async def test_a_stranger_stands_by_and_is_named_once(stage, caplog):
    old = await add(stage, "old", "a")
    strangers = [await add(stage, name, "b", "standby") for name in ("new", "newer")]
    for _ in range(6):
        await stage.generate()
    await eventually(lambda: len(old.requests), 6)
    assert [each.requests for each in strangers] == [[], []]
    assert caplog.text.count("worker new has other weights (b) than the fleet serves (a)") == 1


async def test_gateways_agree_on_the_stranger_also_after_redis_is_emptied(stage):
    await add(stage, "old", "a", started=9)
    for name in ("new", "newer"):  # more and older, so a gateway on its own would choose these
        await add(stage, name, "b", "standby", started=1)
    expected = {"old": "ready", "new": "standby", "newer": "standby"}
    with redis.Redis.from_url(stage.redis_url) as client:
        client.flushall()
        await eventually(lambda: client.get("baton:1:weights:config"), b"a")
    async with Stage(stage.redis_url) as second:
        await second.start()
        await eventually(second.states, expected)
    assert stage.states() == expected


async def test_new_weights_take_over_when_the_old_workers_drain(stage):
    old, new = await add(stage, "old", "a"), await add(stage, "new", "b", "standby")
    streaming, queued = Admission(), Admission()
    begun = await stage.generate(admission=streaming)
    await old.emit(first := await old.next_request(), 0, [1])
    waiting = await stage.generate(admission=queued)
    second = await old.next_request()
    await stage.router.drain("old")
    await eventually(stage.states, {"old": "draining", "new": "ready"})

    await old.end(second, "recalled")  # it has no token yet, so either weights may answer it
    await new.emit(await new.next_request(), 0, [7], finish="stop")
    assert (await read_all(waiting), queued.weights) == ({0: [7]}, "b")
    await old.emit(first, 1, [2])
    await old.end(first, "lost")
    assert "weights that began this answer" in str(await failure(begun))
    assert (len(new.requests), streaming.weights) == (1, "a")


@pytest.mark.slow
@pytest.mark.parametrize("then", ["it comes back", "a stranger restarts", "time runs out"])
async def test_a_crash_does_not_put_a_stranger_in_service(stage, monkeypatch, caplog, then):
    old = await add(stage, "old", "a")
    await add(stage, "new", "b", "standby")
    old.close_socket()
    await old.publisher.__aexit__(None, None, None)  # as when its lease ends
    await eventually(lambda: "old" in stage.states(), False)
    await asyncio.sleep(2 * POLL_SECONDS)
    assert stage.states() == {"new": "standby"}
    assert caplog.text.count("has gone without a drain") == 1

    if then == "it comes back":
        await add(stage, "again", "a")
    elif then == "a stranger restarts":
        await add(stage, "again", "b")
    else:
        monkeypatch.setattr(election, "COMEBACK_SECONDS", 0)
    await eventually(lambda: stage.states()["new"], "standby" if "back" in then else "ready")


async def test_a_stream_goes_on_from_a_released_worker_that_names_no_weights(stage):
    released = await stage.add("released", "both")
    generation = await stage.generate()
    await released.emit(request := await released.next_request(), 0, [1])
    upgraded = await add(stage, "upgraded", "a")
    assert stage.states()["released"] == "ready"
    await released.end(request, "lost")
    await upgraded.emit(await upgraded.next_request(), 1, [2], finish="stop")
    assert await read_all(generation) == {0: [1, 2]}
