"""A job that its link sends after a delay."""

import asyncio
import contextlib

import pytest

from baton.proto.control import Cancel, Generate
from baton.proto.sampling import SamplingParams
from baton.services.common.link import PING_SECONDS, WorkerLink
from tests.services.router.support import Puppet, eventually

pytestmark = pytest.mark.anyio


def job(number):
    return Generate(job=number, prompt=[1], params=SamplingParams(max_tokens=1), choices=(0, 1))


@pytest.fixture
async def worker(redis_url):
    async with Puppet(redis_url, "d", "decode") as puppet:
        yield puppet


@pytest.fixture
async def link(worker):
    with contextlib.closing(WorkerLink(worker.info.address, 20)) as link:
        await eventually(lambda: link.alive)
        yield link


async def test_neither_a_later_job_nor_a_ping_overtakes_it(worker, link):
    heard = []
    for number, delay in enumerate([60, 0, 60, 60]):
        link.submit(job(number), heard.append, delay)
    assert [(await worker.next_request()).job for _ in range(4)] == [0, 1, 2, 3]
    await asyncio.sleep(PING_SECONDS)
    assert (heard, link.open_jobs) == ([], 4)


async def test_it_never_leaves_once_cancelled(worker, link):
    heard = []
    link.submit(job(1), heard.append, delay=0.01)
    link.cancel(1)
    link.submit(job(2), heard.append, delay=0.02)
    assert ((await worker.next_request()).job, heard) == (2, [])


async def test_a_cancel_of_one_choice_takes_it_along(worker, link):
    link.submit(job(1), lambda _: None, delay=60)
    link.cancel(1, 0)
    await eventually(lambda: worker.cancels, [Cancel(1, 0)])
    assert worker.requests == [job(1)]


async def test_it_ends_once_when_the_link_closes(link):
    heard, errors = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, error: errors.append(error))
    link.submit(job(1), heard.append, delay=0.01)
    link.close()
    await asyncio.sleep(0.05)
    assert ([ended.error for ended in heard], errors) == (["lost"], [])


async def test_the_delay_of_an_earlier_job_does_not_release_it(worker, link, monkeypatch):
    monkeypatch.setattr(link, "_ping", lambda: None)  # which would take it along
    await asyncio.sleep(2 * PING_SECONDS)
    link.submit(job(1), lambda _: None, delay=0.01)
    link.submit(job(2), lambda _: None, delay=60)
    assert (await worker.next_request()).job == 1
    await asyncio.sleep(0.1)
    assert job(2) not in worker.requests
