"""When the router asks the index before a job leaves, with scripted workers."""

import asyncio
import contextlib

import pytest

from baton.services.directory import Directory
from tests.services.router.stage import read_all
from tests.services.router.support import chain, eventually

pytestmark = pytest.mark.anyio


def long_prompt(number):
    return [number, *range(999)]


async def leaves_at_once(stage, prompt):
    """Whether the job is sent without one turn of the loop, in which Redis could have answered."""
    turns = []
    asyncio.get_running_loop().call_soon(turns.append, 1)
    await stage.generate(prompt)
    return not turns


async def publish(stage, worker, prompt):
    worker.publisher.record(dict.fromkeys(chain(prompt), "device"))
    async with contextlib.aclosing(Directory(stage.redis_url)) as directory:
        await eventually(
            lambda: directory.matches([chain(prompt[:32])]), {worker.info.id: (32, 32, 0)}
        )


async def test_a_new_prompt_does_not_wait_for_the_index_unless_there_is_a_choice(stage):
    await stage.add("p", "prefill")
    await stage.add("d", "decode")
    prompts = [long_prompt(1), long_prompt(1), long_prompt(2)[:500], long_prompt(3)]
    assert [await leaves_at_once(stage, each) for each in prompts] == [True, False, False, True]
    await stage.add("d2", "decode")
    assert not await leaves_at_once(stage, long_prompt(4))


@pytest.mark.parametrize("length", [5, 1000])
async def test_the_next_turn_of_a_new_prompt_fetches_its_answer(stage, length):
    await stage.add("p", "prefill")
    decode = await stage.add("d", "decode")
    prompt, answer = long_prompt(1)[:length], [7] * 600
    generation = await stage.generate(prompt, max_tokens=600)
    await decode.emit(await decode.next_request(), 0, answer, finish="length")
    await read_all(generation)
    await stage.generate([*prompt, *answer, 1])
    assert (await decode.next_request()).prefix_from == decode.info.address


@pytest.mark.parametrize("length", [100, 1000])
async def test_one_prefix_from_another_gateway_ends_the_guessing(stage, length):
    await stage.add("p", "prefill")
    decode = await stage.add("d", "decode")
    for number in (1, 2):
        await publish(stage, decode, long_prompt(number))
    await stage.generate(long_prompt(1)[:length])
    await decode.next_request()
    await stage.generate([3] * 20)  # lookups are answered in order
    await decode.next_request()
    await stage.generate(long_prompt(2))
    assert (await decode.next_request()).prefix_from == decode.info.address
