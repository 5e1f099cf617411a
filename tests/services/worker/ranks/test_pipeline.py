"""Pipeline stages as real processes, against transformers and against one process."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.models.parallel import Shard
from baton.proto.errors import SetupError
from baton.services.worker.ranks.deferred import DeferredRank
from tests.engine.speculation.test_speculation import NARROW
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.kv_transfer.ranks import needs_nixl
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.worker.ranks.test_drafts_and_ranks import is_alive
from tests.services.worker.support import all_at_once, complete, growth, pair, row_of, tokens_of
from tests.support.cluster import wait_for
from tests.support.oracle import expected_embedding, greedy_tokens, reference_model

slow = pytest.mark.slow
CHUNKS = ("--max-num-batched-tokens", 32)


def sizes(pp, tp=1):
    return "--pipeline-parallel-size", pp, "--tensor-parallel-size", tp


def assert_handed_over(cluster, model, tolerance=2e-4):
    """Several requests at once, of which the decode worker computes no prompt."""
    prompts = [random_prompt(length, length) for length in (100, 33, 9, 1)]
    with growth(cluster, cluster.decode) as grown, ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda each: complete(cluster, each, 40, logprobs=0), prompts))
    assert grown["prefill_tokens"] == 0 < grown["kv_bytes_received"]
    for prompt, answer in zip(prompts, answers, strict=True):
        (choice,) = answer["choices"]
        values = choice["logprobs"]["token_logprobs"]
        assert_logprobs_match(model, prompt, choice["token_ids"], values, tolerance)


@pytest.mark.parametrize(
    ("case", "prefill", "decode", "connector"),
    [
        ("granite", sizes(1), sizes(2), "zmq"),
        pytest.param("gpt2", sizes(2), sizes(1), "shm", marks=slow),
        pytest.param("gemma2", sizes(2), sizes(3), "shm", marks=slow),
        pytest.param("mistral", sizes(2, 2), sizes(1, 3), "zmq", marks=slow),
        pytest.param("qwen3_moe", sizes(1), sizes(2, 2), "shm", marks=slow),
        pytest.param("bloom", sizes(2), sizes(2), "nixl", marks=[slow, needs_nixl]),
    ],
)
def test_families_between_layouts(tmp_path, case, prefill, decode, connector):
    model = save_random(tmp_path, config_of(case, num_hidden_layers=7))
    with pair(model, prefill + CHUNKS, decode, ("--kv-connector", connector)) as cluster:
        assert_handed_over(cluster, model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_stages_that_share_a_card_replay_graphs(deep_model):
    flags = ("--device", "cuda", "--dtype", "float32", "--num-blocks", 64, "--max-num-seqs", 8)
    flags += ("--gpu-memory-utilization", 0.3, "--kv-connector", "cuda-ipc", *CHUNKS)
    with pair(deep_model, sizes(2), sizes(3), flags) as cluster:
        assert_handed_over(cluster, deep_model, 1e-3)
        prompt = random_prompt(40, 7)  # without logprobs, sampling is a graph too
        assert tokens_of(cluster, prompt, 24) == greedy_tokens(deep_model, prompt, 24)


@pytest.fixture(scope="module")
def staged(deep_model):
    small = ("--num-blocks", 24, "--host-cache-gb", 0.01, "--speculate", "ngram")
    with pair(deep_model, sizes(3), sizes(2), small + CHUNKS) as cluster:
        yield cluster


@slow
class TestThreeStagesIntoTwo:
    def test_a_hand_over(self, staged, deep_model):
        assert [row_of(staged, each)["pp"] for each in (staged.prefill, staged.decode)] == [3, 2]
        assert_handed_over(staged, deep_model)

    def test_the_first_stage_runs_three_chunks_before_the_second_has_run_one(
        self, staged, deep_model
    ):
        def received():
            return row_of(staged, staged.decode)["kv_bytes_received"]

        prompt, before = random_prompt(200, 5), received()
        middle = min(psutil.Process(staged.prefill.pid).children(), key=lambda each: each.pid)
        with ThreadPoolExecutor(1) as pool:
            middle.suspend()
            try:
                answer = pool.submit(tokens_of, staged, prompt, 8)
                # It has three of the seven layers, at 256 bytes a token each.
                wait_for(lambda: received() - before == 3 * 32 * 3 * 256)
            finally:
                middle.resume()
        assert answer.result() == greedy_tokens(deep_model, prompt, 8)

    def test_choices_with_penalties_and_drafts(self, staged, deep_model):
        sampled = {"temperature": 1.5, "seed": 4, "n": 3, "frequency_penalty": 0.01, **NARROW}
        prompt = random_prompt(70, 0)
        (wanted,) = generate(make_engine(deep_model), request(prompt, 60, **sampled))
        with growth(staged, staged.decode) as grown:
            choices = complete(staged, prompt, 60, **sampled)["choices"]
        assert {each["index"]: each["token_ids"] for each in choices} == wanted.choices
        assert 0 < grown["accepted_tokens"] < grown["draft_tokens"]

    def test_prompt_logprobs(self, staged, deep_model):
        prompt = random_prompt(90, 3)
        (choice,) = complete(staged, prompt, 3, logprobs=0, echo=True)["choices"]
        values = choice["logprobs"]["token_logprobs"][1:]
        assert len(values) == 92
        assert_logprobs_match(deep_model, prompt, choice["token_ids"][-3:], values)

    def test_embeddings(self, staged, deep_model):
        prompts = [random_prompt(length, 6) for length in (70, 5)]
        answer = staged.openai.embeddings.create(model="", input=prompts)
        expected = [expected_embedding(reference_model(str(deep_model)), each) for each in prompts]
        assert [each.embedding for each in answer.data] == expected

    def test_grammars_in_several_batches(self, staged):
        def constrained(seed):
            schema = {"const": [f"{seed}ab" * 12]}  # it repeats, so drafts are steered too
            fields = {"structured_outputs": {"json": schema}, "ignore_eos": False}
            text = complete(staged, random_prompt(20, seed), 90, **fields)["choices"][0]["text"]
            assert json.loads(text) == schema["const"]

        with growth(staged, staged.decode) as grown, ThreadPoolExecutor(4) as pool:
            list(pool.map(constrained, range(4)))
        assert grown["accepted_tokens"] > 20

    def test_both_tiers_of_the_prefix_cache(self, staged, deep_model):
        prompts = [random_prompt(250, seed) for seed in (11, 12)]  # the pool holds 384 tokens
        with growth(staged, staged.prefill) as grown:
            for prompt in prompts * 2 + prompts[1:]:  # one token needs no decode worker
                assert tokens_of(staged, prompt, 1) == greedy_tokens(deep_model, prompt, 1)
        assert grown["host_hit_tokens"] > 100 < grown["device_hit_tokens"]
        assert tokens_of(staged, prompts[0], 9) == greedy_tokens(deep_model, prompts[0], 9)

    def test_preemption(self, staged, deep_model):
        prompts = [random_prompt(20, seed) for seed in range(20, 24)]
        with growth(staged, staged.decode) as grown:
            answers = all_at_once(staged, prompts, 200)
        assert answers == [greedy_tokens(deep_model, prompt, 200) for prompt in prompts]
        assert grown["preemptions"]

    def test_a_dead_stage_ends_its_worker_and_loses_no_stream(self, staged, deep_model):
        prompt, ranks = random_prompt(20, 30), psutil.Process(staged.decode.pid).children()
        body = {"prompt": prompt, "max_tokens": 350, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        tokens = []
        with staged.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in (line for line in reply.iter_lines() if line.startswith("data: {")):
                tokens += json.loads(line[5:])["choices"][0]["token_ids"]
                if len(tokens) > 5 and staged.decode.expected:
                    staged.decode.expected = False
                    ranks[0].kill()
                    assert staged.decode.process.wait(10) == 1
        assert tokens == greedy_tokens(deep_model, prompt, 350)
        assert not any(map(is_alive, ranks))


def test_decodes_are_dealt_to_a_batch_for_each_stage(tiny_model):
    model = make_engine(tiny_model, ahead=False).model
    model = replace(model, budget=replace(model.budget, stages=3, decode_steps=1))
    launched, in_flight = [], []

    def run(plan):
        in_flight.append(launched.copy())
        launched.pop(0)
        return model.runner.launch(plan)

    def launch(plan):
        launched.append([span.row for span in plan.spans])
        return lagging.launch(plan)

    lagging = DeferredRank(SimpleNamespace(launch=run))
    engine = Engine(model, EngineConfig(speculate="off"), SimpleNamespace(launch=launch))
    prompts = [random_prompt(9, seed) for seed in range(6)]
    answers = generate(engine, *(request(prompt, 8) for prompt in prompts))
    assert [each.tokens for each in answers] == [greedy_tokens(tiny_model, p, 8) for p in prompts]
    assert in_flight[1] == [[0, 1], [2, 3], [4, 5]]
    assert all(len(steps) == 3 for steps in in_flight[1:-4])


@pytest.mark.parametrize("field", [{"draft_model": "a/b"}, {"decode_steps": 2}])
def test_what_needs_tokens_on_the_device_is_refused(field):
    with pytest.raises(SetupError, match=f"--{next(iter(field)).replace('_', '-')} .*--pipeline"):
        EngineConfig(pipeline_parallel_size=2, **field)


def test_a_stage_needs_a_layer():
    with pytest.raises(SetupError, match="--pipeline-parallel-size can be at most 2"):
        Shard(stages=3).layers(2)
