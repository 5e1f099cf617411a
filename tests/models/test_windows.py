"""Blocks behind a sliding window are freed and are not shipped, layer by layer."""

import pytest

from baton.engine.lanes import lane_windows
from baton.proto.control import Generate
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.models.support import assert_logprobs_match, config_of, save_random
from tests.services.worker.support import address_of, complete, growth, pair, run_job

WINDOW, SLIDES, FULL = 21, "sliding_attention", "full_attention"
LAYER_BYTES = 2 * 2 * 32 * 4  # for a token: keys and values, KV heads, their size, float32


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Three lanes, whose second tier is not full."""
    layers = {"num_hidden_layers": 5, "layer_types": [SLIDES, SLIDES, FULL, SLIDES, SLIDES]}
    return save_random(tmp_path_factory.mktemp("mixed"), config_of("gemma3_text", **layers))


@pytest.mark.parametrize(
    ("windows", "lanes"),
    [
        ((), (0,)),
        ((7, 7), (7,)),
        ((7, 0, 7, 0), (7, 0)),
        ((7, 7, 0, 7), (7, 7, 0)),
        ((0, 0, 7),) * 2,
    ],
)
def test_lanes_are_the_pattern_that_the_layers_repeat(windows, lanes):
    assert lane_windows(windows) == lanes


def test_a_long_answer_holds_only_its_window(saved):
    engine, held = make_engine(saved("mistral")), []
    engine.roster.add(engine.sequence_for(Generate(job=0, **request([1, 2], 200))))
    while engine.advance() is not None:
        held.append(engine.load().blocks_held)
    assert max(held) == 3


def test_a_tier_is_reported_written_only_when_all_its_lanes_are(mixed):
    engine, seen = make_engine(mixed, num_blocks=14, max_model_len=200), {}
    cache = engine.model.runner.rank.cache
    cache.progress.note_written = lambda count: seen.update({count: cache["target"].clone()})
    generate(engine, request(random_prompt(40, 0), 1))
    assert list(seen) == [1]
    assert seen[1][0].equal(cache["target"][0])
    assert not seen[1][1].equal(cache["target"][1])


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
def test_only_windows_are_shipped(mixed):
    decode = ("--tensor-parallel-size", 2, "--block-size", 32)
    with pair(mixed, (), decode, ("--speculate", "off", "--dtype", "float32")) as cluster:
        prompt = random_prompt(150, 0)
        with growth(cluster, cluster.decode) as grown:
            choices = complete(cluster, prompt, 50, logprobs=0, n=2)["choices"]
        assert grown["prefill_tokens"] == 0
        assert grown["kv_bytes_received"] == 2 * LAYER_BYTES * (150 + 2 * WINDOW)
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
