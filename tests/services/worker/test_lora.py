"""Adapters in real processes: across a hand-over, under tensor parallelism, and as admin jobs."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton.proto.control import AdminJob
from tests.engine.support import random_prompt, request
from tests.models.lora.adapters import assert_matches_peft, save_adapter
from tests.models.support import config_of, save_random
from tests.services.worker.support import Client, growth, pair, run_job
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow


def check_at_once(model, jobs):
    """Each job is an adapter, a worker, and the worker that computes its prompt."""

    async def run(adapter, worker, source, prompt):
        async with Client(worker, source) as client:
            client.submit(request(prompt, 12, adapter=adapter, logprobs=0))
            assert (await client.result()).error is None
            return client.tokens, [s.value for each in client.outputs for s in each.logprobs]

    prompts = [random_prompt(50, index // 4) for index in range(len(jobs))]
    with ThreadPoolExecutor(len(jobs)) as pool:
        answers = pool.map(lambda job, prompt: asyncio.run(run(*job, prompt)), jobs, prompts)
    for (adapter, *_), prompt, answer in zip(jobs, prompts, answers, strict=True):
        assert_matches_peft(model, adapter, prompt, *answer)


def operate(worker, command, adapter):
    """The ending, and the digests that the worker names after it."""

    async def run():
        async with Client(worker) as client:
            client.link.submit(AdminJob(1, command, adapter), client._receive)
            ended = await client.result()
            await asyncio.sleep(1)  # for a status that is newer
            return ended, client.link.status.adapters

    return asyncio.run(run())


@pytest.mark.filterwarnings("ignore:`lora_bias=True` was passed")  # for a layer with no bias
@pytest.mark.parametrize(
    ("case", "prefill", "decode"),
    [
        ("qwen2", "--tensor-parallel-size 1", "--tensor-parallel-size 2"),
        ("gpt2", "--tensor-parallel-size 2", "--tensor-parallel-size 3"),
        ("phi3", "--pipeline-parallel-size 2", "--pipeline-parallel-size 2 --max-loras 2"),
        ("opt 350m", "--pipeline-parallel-size 2", "--tensor-parallel-size 2"),
        ("falcon 40B", "--tensor-parallel-size 3", "--max-loras 2"),
    ],
)
def test_adapters_match_peft_across_a_hand_over(tmp_path, case, prefill, decode):
    model = save_random(tmp_path / "model", config_of(case))
    configs = [{"r": 2}, {"r": 8, "bias": "all", "lora_bias": True}, {"r": 16}]
    adapters = [save_adapter(model, tmp_path / str(n), n, **c) for n, c in enumerate(configs)]
    with pair(model, prefill.split(), decode.split(), ["--enable-lora"]) as cluster:
        with growth(cluster, cluster.decode) as grown:
            check_at_once(model, [(a, cluster.decode, cluster.prefill) for a in (*adapters, None)])
        assert grown["prefill_tokens"] == 0


def test_workers_with_one_slot_each_compute_each_others_prompts(tiny_model, tmp_path):
    adapters = [save_adapter(tiny_model, tmp_path / str(seed), seed) for seed in range(4)]
    with pair(tiny_model, both_get=["--enable-lora", "--max-loras", 1]) as cluster:
        ways = [(cluster.decode, cluster.prefill), (cluster.prefill, cluster.decode)]
        check_at_once(tiny_model, [(each, *way) for way in ways * 2 for each in adapters])


def test_admin_jobs_and_requests_name_what_is_wrong(tiny_model, tmp_path):
    good = save_adapter(tiny_model, tmp_path / "good")
    wide = save_adapter(tiny_model, tmp_path / "wide", r=32)
    with Cluster(tiny_model) as cluster:
        able, unable = cluster.add_worker("both", "--enable-lora"), cluster.add_worker("both")
        cluster.wait_ready()
        for worker, named, held in (able, "--max-lora-rank", []), (unable, "--enable-lora", None):
            ended, digests = operate(worker, "load-adapter", wide)
            assert (ended.error, named in ended.message, digests) == ("invalid", True, held)
            ended, _ = run_job(worker, request([1], adapter=wide))
            assert (ended.error, named in ended.message) == ("invalid", True)

        ended, digests = operate(able, "load-adapter", good)
        assert (ended.error, digests) == (None, [good.digest])
        shutil.rmtree(good.source)
        ended, tokens = run_job(able, request([1], 3, adapter=good, allowed_token_ids=(7,)))
        assert (ended.error, tokens) == (None, [7, 7, 7])
        ended, digests = operate(able, "unload-adapter", good)
        assert (ended.error, digests) == (None, [])
