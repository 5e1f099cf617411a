"""--max-queue-seconds holds when a burst comes before anything could be predicted."""

import asyncio

import aiohttp
import pytest

from baton.proto.control import Load
from baton.services.router import Admission
from tests.services.router.stage import failure, read_all
from tests.support.cluster import Cluster

pytestmark = pytest.mark.anyio

LIMIT = 0.5
TRACED = {"prompt": [5] * 20, "ignore_eos": True, "return_trace": True}


@pytest.fixture(scope="module")
def narrow(tiny_model):
    with Cluster(tiny_model, ["--max-queue-seconds", LIMIT]) as cluster:
        cluster.add_worker("prefill")
        cluster.add_worker("decode", "--max-num-seqs", 2)
        cluster.wait_ready()
        yield cluster


async def test_in_a_burst_each_request_starts_within_the_limit_or_is_refused(narrow):
    async def ask():
        async with session.post("/v1/completions", json=TRACED | {"max_tokens": 300}) as reply:
            return reply.status, await reply.json()

    async with aiohttp.ClientSession(narrow.url) as session:
        answers = await asyncio.gather(*(ask() for _ in range(40)))
    assert {status for status, _ in answers} == {200, 429}
    stages = [body["trace"]["seconds"] for status, body in answers if status == 200]
    # The worker looks at deadlines between two steps.
    assert max(each["blocks"] + each["queue"] for each in stages) < 2 * LIMIT
    narrow.wait_idle()


async def test_an_overdue_request_is_not_tried_elsewhere(stage):
    await stage.start(max_queue_seconds=0.2)
    worker = await stage.add("w", "both")
    other = await stage.add("other", "both", load=Load(blocks_total=10_000, running=99))
    generation = await stage.generate()
    request = await worker.next_request()
    assert 0 <= request.max_queue_seconds <= 0.2
    await asyncio.sleep(0.2)
    await worker.end(request, "busy")
    assert ((await failure(generation)).kind, other.requests) == ("busy", [])


async def test_a_batch_is_not_refused_once_one_of_its_prompts_has_a_token(stage):
    await stage.start(max_queue_seconds=0.01)
    worker, admission = await stage.add("w", "both"), Admission()
    batch = [await stage.generate([n] * 50, admission=admission) for n in range(2)]
    first, second = await worker.next_request(), await worker.next_request()
    await worker.emit(second, 0, [2], finish="stop")
    await asyncio.sleep(0.01)
    await worker.end(first, "busy")
    retry = await worker.next_request()
    assert (retry.admitted, retry.max_queue_seconds) == (True, None)
    await worker.emit(retry, 0, [1], finish="stop")
    assert [await read_all(each) for each in batch] == [{0: [1]}, {0: [2]}]
