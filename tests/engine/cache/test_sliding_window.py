"""Blocks behind a sliding window are freed and are not shipped, layer by layer."""

import pytest
import torch

from baton.kernels.state import progress
from baton.proto.control import Generate
from tests.engine.support import Answer, generate, make_engine, random_prompt, request
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.worker.support import address_of, complete, growth, pair, run_job

WINDOW, SLIDES, FULL = 21, "sliding_attention", "full_attention"
LAYER_BYTES = 2 * 2 * 32 * 4  # for a token: keys and values, KV heads, their size, float32


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Two cache groups, of one layer and of four."""
    layers = {"num_hidden_layers": 5, "layer_types": [SLIDES, SLIDES, FULL, SLIDES, SLIDES]}
    return save_random(tmp_path_factory.mktemp("mixed"), config_of("gemma3_text", **layers))


def test_a_long_answer_holds_only_its_window(saved):
    engine, held = make_engine(saved("mistral")), []
    engine.submit(engine.sequence_for(Generate(job=0, **request([1, 2], 200))))
    while engine.step() is not None:
        held.append(engine.load().blocks_held)
    assert max(held) == 3


@torch.inference_mode()
def test_each_mark_vouches_for_the_written_layers_of_every_group(mixed, monkeypatch):
    engine = make_engine(mixed, num_blocks=14, max_model_len=200)
    cache = engine.model.runner.rank.cache
    monkeypatch.setattr(cache.progress, "_on_gpu", True)
    monkeypatch.setattr(progress, "_recorded_event", cache.buffers[0].clone)
    generate(engine, request(random_prompt(40, 0), 1))
    *marks, _ = cache.progress.milestones()
    assert [mark.layers for mark in marks] == [(2, 0), (3, 1), (4, 1)]
    for ends, memory in marks:
        for end, then, now in zip(ends, cache.layout.views([memory]), cache.tensors, strict=True):
            blocks = engine.find_kv(random_prompt(40, 0), "")[0].groups[int(len(now) == 4)]
            written = [then[at, :, blocks].equal(now[at, :, blocks]) for at in range(len(now))]
            assert written == [at < end for at in range(len(now))]


@pytest.mark.parametrize("target", ["mistral", "gemma2"])
def test_a_window_is_freed_beside_a_draft_that_keeps_all(saved, target):
    model, prompt = saved(target), random_prompt(30, 0)
    engine = make_engine(model, speculate="draft", draft_model=str(model))
    engine.submit(engine.sequence_for(Generate(job=0, **request(prompt, 151, logprobs=0))))
    answer, held = Answer(), []
    while (outputs := engine.step()) is not None:
        list(map(answer.add, outputs))
        held.append(engine.cache.num_held)
    whole, windowed = map(max, zip(*held, strict=True))
    assert (whole, windowed) == (12, 3)
    assert engine.load().accepted_tokens == engine.load().draft_tokens > 100
    assert_logprobs_match(model, prompt, answer.tokens, [s.value for s in answer.logprobs])


def test_more_answers_fit_than_would_with_all_their_blocks(mixed):
    engine = make_engine(mixed, num_blocks=14, max_model_len=200, host_cache_gb=0.001)
    prompts = [random_prompt(10, seed) for seed in range(2)]
    answers = generate(engine, *(request(prompt, 140, logprobs=0) for prompt in prompts))
    assert engine.load().preemptions == 0  # each has 10 blocks' worth of tokens
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_logprobs_match(mixed, prompt, answer.tokens, [s.value for s in answer.logprobs])

    # The window at token 48 has been evicted to host memory since.
    prompt = [*prompts[0], *answers[0].tokens][:50]
    (again,) = generate(engine, request(prompt, 4, logprobs=0))
    assert again.outputs[0].cached_tokens == 48
    assert engine.load().host_hit_tokens > 0
    assert_logprobs_match(mixed, prompt, again.tokens, [s.value for s in again.logprobs])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [("--tensor-parallel-size", 2), ("--pipeline-parallel-size", 2)])
def test_only_windows_are_shipped(mixed, ranks):
    decode = (*ranks, "--block-size", 32)  # the second stage has no layer of full attention
    with pair(mixed, (), decode, ("--speculate", "off", "--dtype", "float32")) as cluster:
        prompt = random_prompt(150, 0)
        with growth(cluster, cluster.decode) as grown:
            choices = complete(cluster, prompt, 50, logprobs=0, n=2)["choices"]
        assert grown["prefill_tokens"] == 0
        assert grown["kv_bytes_received"] == LAYER_BYTES * (150 + 4 * WINDOW)
        for choice in choices:
            values = choice["logprobs"]["token_logprobs"]
            assert_logprobs_match(mixed, prompt, choice["token_ids"], values)

        # The decode worker lends a shorter prefix than it is asked for: that of its full blocks.
        turn = prompt + choices[0]["token_ids"] + random_prompt(60, 1)
        fields = request(turn, 8) | {"prefix_from": address_of(cluster.decode)}
        with growth(cluster, cluster.prefill) as grown:
            _, tokens = run_job(cluster.prefill, fields)
        assert grown["prefill_tokens"] == len(turn) - 192
        assert tokens == generate(make_engine(mixed), request(turn, 8))[0].tokens
