"""Batching, caching and preemption change no token."""

import threading
from collections import defaultdict

import pytest
import torch

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.engine.guidance.factory import GuideFactory
from baton.proto.control import Generate, Rates
from tests.engine.support import generate, make_engine, random_prompt, request
from tests.support.oracle import greedy_tokens, reference_logits

PROMPTS = [random_prompt(length, length) for length in (1, 5, 15, 16, 17, 47, 70)]
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.3}


@pytest.fixture(scope="module")
def expected(tiny_model):
    return [greedy_tokens(tiny_model, prompt, 40) for prompt in PROMPTS]


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"max_num_seqs": 2, "block_size": 32},
        {"decode_steps": 5, "enable_prefix_caching": False},
    ],
    ids=str,
)
def test_a_batch_gives_what_transformers_gives(tiny_model, expected, settings, ahead):
    engine = make_engine(tiny_model, ahead=ahead, **settings)
    answers = generate(engine, *(request(prompt, 40) for prompt in PROMPTS))
    assert [answer.tokens for answer in answers] == expected
    assert engine.load().prefill_tokens == sum(map(len, PROMPTS))


def test_preemption_changes_no_token(tiny_model):
    requests = [request(p, 150, **(SAMPLED if i % 2 else {})) for i, p in enumerate(PROMPTS)]
    calm = generate(make_engine(tiny_model), *requests)
    engine = make_engine(tiny_model, num_blocks=20)
    assert [a.tokens for a in generate(engine, *requests)] == [a.tokens for a in calm]
    assert engine.load().preemptions > 0


@pytest.mark.parametrize("length", [31, 32, 33])
def test_repeated_and_extended_prompts_come_from_the_cache(tiny_model, length):
    engine, prompt = make_engine(tiny_model), random_prompt(length, 3)
    (cold,), (again,) = generate(engine, request(prompt)), generate(engine, request(prompt))
    longer = [*prompt, *cold.tokens, 5]
    (extended,) = generate(engine, request(longer))
    assert again.tokens == cold.tokens == greedy_tokens(tiny_model, prompt, 24)
    assert extended.tokens == greedy_tokens(tiny_model, longer, 24)
    cached = [answer.outputs[0].cached_tokens for answer in (cold, again, extended)]
    assert cached == [0, (length - 1) // 16 * 16, 48]


def test_the_least_recently_used_prefix_is_evicted(tiny_model):
    engine = make_engine(tiny_model, num_blocks=5)
    first, second, third = (request(random_prompt(33, seed), 1) for seed in range(3))

    def cached(each):
        return generate(engine, each)[0].outputs[0].cached_tokens

    assert [cached(each) for each in (first, second, first, third, first, second)] == [
        0,
        0,
        32,
        0,
        32,
        0,
    ]


@pytest.mark.parametrize("length", [20, 32])
@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 2}, {"num_blocks": 4}], ids=str)
def test_choices_share_a_prompt_and_equal_lone_runs(tiny_model, length, settings):
    engine, fields = (
        make_engine(tiny_model, **settings),
        request(random_prompt(length, 1), n=4, **SAMPLED),
    )
    (together,) = generate(engine, fields)
    if "num_blocks" not in settings:
        assert engine.load().prefill_tokens == length
    for choice in range(4):
        (alone,) = generate(engine, fields | {"choices": (choice,)})
        assert alone.choices[choice] == together.choices[choice]
    assert len({tuple(tokens) for tokens in together.choices.values()}) == 4


def test_a_request_continues_from_its_tokens(tiny_model):
    params = SAMPLED | {"repetition_penalty": 1.2, "presence_penalty": 0.5}
    (whole,) = generate(make_engine(tiny_model), request(PROMPTS[3], 30, **params))
    rest = request(PROMPTS[3], 30, output=whole.tokens[:11], **params)
    (continued,) = generate(make_engine(tiny_model), rest)
    assert continued.tokens == whole.tokens[11:]
    assert continued.outputs[0].position == 11


def test_logprobs_are_the_models_own(tiny_model):
    prompt = PROMPTS[5]
    _, answer = generate(
        make_engine(tiny_model), request(PROMPTS[1]), request(prompt, 10, logprobs=4, **SAMPLED)
    )
    wanted = reference_logits(tiny_model, prompt + answer.tokens).log_softmax(-1)[
        len(prompt) - 1 : -1
    ]
    values = torch.tensor([each.value for each in answer.logprobs])
    torch.testing.assert_close(values, wanted[range(10), answer.tokens], atol=1e-4, rtol=0)
    assert [each.top_ids for each in answer.logprobs] == wanted.topk(4).indices.tolist()


def test_stop_tokens_wait_for_min_tokens(tiny_model, expected):
    engine, stop = make_engine(tiny_model, decode_steps=4), expected[1][2]
    early, late = generate(
        engine,
        request(PROMPTS[1], stop_token_ids=(stop,)),
        request(PROMPTS[1], stop_token_ids=(stop,), min_tokens=9, logit_bias={stop: 100}),
    )
    assert early.tokens == expected[1][: expected[1].index(stop) + 1]
    assert late.tokens.index(stop) == len(late.tokens) - 1 == 9
    assert early.finish == late.finish == {0: "stop"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (request([258]), "outside the vocabulary"),
        (request([1], logit_bias={999: 1}), "outside the vocabulary"),
        (request([1] * 500, 13), "maximum context length is 512"),
        (request([1], 2, output=[1, 2]), "already max_tokens"),
    ],
)
def test_what_cannot_be_served_is_refused(tiny_model, fields, named):
    with pytest.raises(ValueError, match=named):
        make_engine(tiny_model).sequence_for(Generate(job=1, **fields))


def test_submit_compiles_a_grammar_aside_and_cancel_reaches_every_stage(tiny_model):
    loaded, woken = make_engine(tiny_model).model, threading.Semaphore(0)
    engine = Engine(loaded, EngineConfig(), loaded.runner, GuideFactory(tiny_model, loaded.spec))
    grammars = ['start: "abc"', "start: (", 'start: "never"']
    for job, grammar in enumerate(grammars):
        fields = request([1], 3, grammar=grammar)
        engine.submit(engine.sequence_for(Generate(job=job, **fields)), woken.release)
    engine.submit(engine.sequence_for(Generate(job=3, **request([1], 50, n=3))))
    assert engine.num_queued == 4
    engine.cancel(2)
    assert all(woken.acquire(timeout=60) for _ in grammars)

    tokens = defaultdict(list)
    while (outputs := engine.step()) is not None:
        for output in outputs:
            tokens[output.job, output.choice] += output.tokens
            engine.cancel(3, keep={1})
    lengths = {key: len(each) for key, each in tokens.items()}
    assert lengths == {(0, 0): 3, (3, 0): 1, (3, 1): 50, (3, 2): 1}
    assert list(engine.failures) == [1]
    assert (engine.num_queued, engine.load().blocks_held) == (0, 0)


def test_a_salt_keeps_prefixes_apart(tiny_model):
    engine = make_engine(tiny_model)
    answers = [
        generate(engine, request(PROMPTS[5], 1, cache_salt=s))[0] for s in ("a", "b", "", "a")
    ]
    assert [answer.outputs[0].cached_tokens for answer in answers] == [0, 0, 0, 32]


@pytest.mark.parametrize(("gap", "chunk"), [(None, 255), (0.145, 127), (0.1, 255)])
def test_a_decode_s_gap_limits_the_prompts_beside_it_if_it_can_be_kept(tiny_model, gap, chunk):
    engine, prompt = make_engine(tiny_model, ahead=False), random_prompt(400, 1)
    engine.scheduler.rates = Rates(decode_step=0.01, prompt_step=0.01, prompt_token=0.001)
    decode = Generate(job=1, max_gap_seconds=gap, **request([1, 2, 3], 50))
    engine.submit(engine.sequence_for(decode))
    while not engine.step():
        pass
    engine.submit(seq := engine.sequence_for(Generate(job=2, **request(prompt, 4))))
    while not seq.num_computed_tokens:
        engine.step()
    assert seq.num_computed_tokens == chunk
    while engine.step() is not None:
        pass
    assert seq.tokens[400:] == greedy_tokens(tiny_model, prompt, 4)
