"""Hand-overs of long prompts, with a model that has two cache groups."""

import asyncio

import pytest

from baton.proto.control import Ended, Generate
from baton.services.common.link import new_job_id
from tests.engine.support import random_prompt, request
from tests.models.support import config_of, save_random
from tests.services.worker.support import Client, complete, growth, pair
from tests.support.oracle import greedy_tokens


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    config = config_of("gemma3_text", max_position_embeddings=2048)
    model = save_random(tmp_path_factory.mktemp("long"), config)
    with pair(model, both_get=("--speculate", "off", "--dtype", "float32")) as cluster:
        yield cluster


def test_a_long_prompt_is_computed_once(cluster):
    prompt = random_prompt(1200, 0)
    with growth(cluster, cluster.prefill) as there, growth(cluster, cluster.decode) as here:
        choices = complete(cluster, prompt, 6, n=2)["choices"]
    assert [each["token_ids"] for each in choices] == [greedy_tokens(cluster.model, prompt, 6)] * 2
    assert (there["prefill_tokens"], here["prefill_tokens"]) == (1200, 0)


def test_a_released_gateways_head_start_does_not_compute_the_prompt_twice(cluster):
    prompt, early = random_prompt(600, 1), new_job_id()
    fields = request(prompt, 6) | {"head_start": early}

    async def scenario():
        async with (
            Client(cluster.prefill) as source,
            Client(cluster.decode, cluster.prefill) as own,
        ):
            replies = []
            source.link.submit(Generate(job=early, **fields), replies.append)
            await source.until(lambda load: replies)
            own.submit(fields)
            await own.result()
            assert (replies, own.outputs[0].cached_tokens) == ([Ended(early)], 0)
            return own.tokens

    with growth(cluster, cluster.prefill) as there, growth(cluster, cluster.decode) as here:
        assert asyncio.run(scenario()) == greedy_tokens(cluster.model, prompt, 6)
    assert (there["prefill_tokens"], here["prefill_tokens"]) == (len(prompt), 0)


def test_a_cancel_on_the_heels_of_its_job_leaves_nothing_behind(cluster):
    async def scenario():
        async with Client(cluster.decode, cluster.prefill) as own:
            await own.until(lambda load: True)
            for seed in range(8):
                own.submit(request(random_prompt(2000, 20 + seed), 6))
                await asyncio.sleep(seed / 2000)
                own.link.cancel(own.job)

    asyncio.run(scenario())
    cluster.wait_idle()
    assert [(row["blocks_held"], row["blocks_quarantined"]) for row in cluster.workers()] == [
        (0, 0)
    ] * 2
