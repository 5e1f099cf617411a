"""A source that begins a prompt before the fetch for it comes."""

import asyncio

import pytest

from baton.proto.control import Generate
from baton.services.common.link import new_job_id
from tests.engine.support import random_prompt, request
from tests.models.support import config_of, save_random
from tests.services.worker.support import Client, complete, growth, pair
from tests.support.oracle import greedy_tokens


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    config = config_of("gemma3_text", max_position_embeddings=2048)  # it has two lanes
    model = save_random(tmp_path_factory.mktemp("long"), config)
    with pair(model, both_get=("--speculate", "off", "--dtype", "float32")) as cluster:
        yield cluster


def begin(source, fields, job):
    endings = []
    source.link.submit(Generate(job=job, head_start=job, **fields), endings.append)
    return endings


def test_a_long_prompt_is_computed_once(cluster):
    prompt = random_prompt(1200, 0)
    with growth(cluster, cluster.prefill) as there, growth(cluster, cluster.decode) as here:
        choices = complete(cluster, prompt, 6, n=2)["choices"]
    assert [each["token_ids"] for each in choices] == [greedy_tokens(cluster.model, prompt, 6)] * 2
    assert (there["prefill_tokens"], here["prefill_tokens"]) == (1200, 0)


@pytest.mark.parametrize("fetch_comes_first", [False, True])
def test_the_fetch_may_come_after_all_is_computed_or_first(cluster, fetch_comes_first):
    prompt, job = random_prompt(600, 1 + fetch_comes_first), new_job_id()
    fields = request(prompt, 6)

    async def scenario():
        async with (
            Client(cluster.prefill) as source,
            Client(cluster.decode, cluster.prefill) as own,
        ):
            await source.until(lambda load: True)
            before = source.link.status.load.prefill_tokens
            if not fetch_comes_first:
                endings = begin(source, fields, job)
                await source.until(lambda load: load.prefill_tokens == before + len(prompt))
            own.submit(fields | {"head_start": job})
            await own.result()
            if fetch_comes_first:
                endings = begin(source, fields, job)
            await source.until(lambda load: endings)
            assert [ending.error for ending in endings] == [None]
            return own.tokens

    with growth(cluster, cluster.prefill) as there, growth(cluster, cluster.decode) as here:
        assert asyncio.run(scenario()) == greedy_tokens(cluster.model, prompt, 6)
    assert (there["prefill_tokens"], here["prefill_tokens"]) == (len(prompt), 0)


def test_what_nobody_fetches_is_let_go(cluster):
    fields, job = request(random_prompt(100, 3), 4), new_job_id()

    async def scenario():
        async with (
            Client(cluster.prefill) as source,
            Client(cluster.decode, cluster.prefill) as own,
        ):
            endings = begin(source, fields, job)
            await source.until(lambda load: endings and not load.blocks_held)
            assert [ending.message for ending in endings] == ["nobody fetched it"]
            own.submit(fields | {"head_start": job})
            await own.result()
            return own

    late = asyncio.run(scenario())
    assert late.tokens == greedy_tokens(cluster.model, fields["prompt"], 4)
    assert late.outputs[0].cached_tokens == 0


def test_a_cancel_on_the_heels_of_its_job_leaves_nothing_behind(cluster):
    async def scenario():
        async with Client(cluster.decode, cluster.prefill) as own:
            await own.until(lambda load: True)
            for seed in range(8):
                own.submit(request(random_prompt(2000, 20 + seed), 6) | {"head_start": seed})
                await asyncio.sleep(seed / 2000)
                own.link.cancel(own.job)

    asyncio.run(scenario())
    cluster.wait_idle()
    assert [(row["blocks_held"], row["blocks_quarantined"]) for row in cluster.workers()] == [
        (0, 0)
    ] * 2
