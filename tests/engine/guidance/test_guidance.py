"""Grammars, bans and processors, alone and with every way of running ahead."""

import json
import re
import threading
import time

import pytest
import torch
from llguidance import LLMatcher
from transformers import AutoTokenizer, TypicalLogitsWarper

from baton.engine.guidance import grammar, guide, processors
from baton.engine.guidance.factory import GuideFactory
from baton.models.registry import load_spec
from baton.proto.control import Generate
from baton.proto.sampling import Ban, Processor, SamplingParams
from baton.proto.steps import Processing
from tests.engine.speculation.test_speculation import engine_with
from tests.engine.support import DEVICES, Answer, generate, make_engine, random_prompt, request
from tests.support.oracle import greedy_tokens, reference_logits

PATTERN = r"(ab|ac){6}-[0-9]{3}"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "kind": {"enum": ["x", "y"]}},
    "required": ["ok", "kind"],
    "additionalProperties": False,
}
SAMPLED = {"temperature": 1.0, "seed": 1, "ignore_eos": False}
REQUESTS = [
    request([1, 2], 40, n=3, grammar=LLMatcher.grammar_from_regex(PATTERN), **SAMPLED),
    request(
        random_prompt(30, 0),
        60,
        grammar=LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}),
        logprobs=1,
        **SAMPLED,
    ),
    request([3], 30),
    request([4], 30, allowed_token_ids=(5, 6, 7), bans=(Ban((5, 6)), Ban((7,), 3, 20)), **SAMPLED),
    request([5], 30, typical_p=0.2, **SAMPLED),
]


@pytest.fixture(scope="module")
def guides(deep_model):
    return GuideFactory(deep_model, load_spec(deep_model))


@pytest.fixture(scope="module")
def plain(deep_model, guides):
    return generate(make_engine(deep_model, ahead=False, decode_steps=1), *REQUESTS, guides=guides)


def test_each_constraint_holds_and_spares_its_neighbours(deep_model, plain):
    regex, schema, free, banned, _ = plain
    decode = AutoTokenizer.from_pretrained(deep_model).decode
    texts = {decode(tokens[:-1]) for tokens in regex.choices.values()}
    assert len(texts) == 3
    assert all(re.fullmatch(PATTERN, text) for text in texts)
    assert set(json.loads(decode(schema.tokens[:-1]))) == {"ok", "kind"}
    assert {*regex.finish.values(), *schema.finish.values()} == {"stop"}
    unmasked = reference_logits(deep_model, REQUESTS[1]["prompt"])[-1].log_softmax(-1)
    assert schema.logprobs[0].value == pytest.approx(unmasked[schema.tokens[0]].item(), abs=1e-4)
    assert free.tokens == greedy_tokens(deep_model, [3], 30)
    assert set(banned.tokens) == {5, 6, 7}
    assert 7 not in banned.tokens[3:20]
    assert (5, 6) not in zip(banned.tokens, banned.tokens[1:], strict=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("off", {"decode_steps": 4}),
        ("ngram", {"decode_steps": 3}),
        ("draft", {"num_blocks": 7, "max_num_batched_tokens": 20}),
    ],
    ids=["multi-step", "ngram", "draft"],
)
def test_running_ahead_changes_nothing(deep_model, drafts, guides, plain, device, name, settings):
    engine = engine_with(name, deep_model, drafts, device=device, **{"num_blocks": 64} | settings)
    answers = generate(engine, *REQUESTS, guides=guides)
    assert [answer.choices for answer in answers] == [answer.choices for answer in plain]
    assert name == "off" or engine.load().accepted_tokens > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["off", "draft"])
def test_a_slow_mask_holds_up_its_own_request_alone(
    deep_model, drafts, guides, plain, device, name, monkeypatch
):
    monkeypatch.setattr(guide, "INLINE_SECONDS", -1)
    monkeypatch.setattr(grammar, "_QUICK_SECONDS", -1)
    engine = engine_with(name, deep_model, drafts, device=device, num_blocks=64, decode_steps=3)
    slow, free = (
        engine.sequence_for(Generate(job=job, **fields))
        for job, fields in enumerate((REQUESTS[0] | {"choices": (0,)}, REQUESTS[2]))
    )
    slow.guide = guides.make(slow.params, slow.stop_ids)
    restrict, go_on = slow.guide.grammar.restrict, threading.Event()
    slow.guide.grammar.restrict = lambda mask: (go_on.wait(30), restrict(mask))
    engine.submit(slow)
    engine.submit(free)
    answers = [Answer(), Answer()]
    while (outputs := engine.step()) is not None:
        for output in outputs:
            answers[output.job].add(output)
        if free.done and not go_on.is_set():
            assert len(answers[0].tokens) == 1
            go_on.set()
    assert [answer.tokens for answer in answers] == [plain[0].tokens, plain[2].tokens]


def test_no_more_is_drafted_than_gets_its_masks_in_time(deep_model, guides):
    engine = make_engine(deep_model, speculate="ngram")
    fields = request([1, 2], 40, grammar=LLMatcher.grammar_from_regex("a{80}"))
    seq = engine.sequence_for(Generate(job=0, **fields))
    seq.guide = guides.make(seq.params, seq.stop_ids)
    restrict, pause = seq.guide.grammar.restrict, 0.55 * guide.PATIENCE_SECONDS
    seq.guide.grammar.restrict = lambda mask: (time.sleep(pause), restrict(mask))
    engine.submit(seq)
    while engine.step() is not None:
        pass
    assert engine.load().draft_tokens == 0


def test_a_grammar_continues_from_its_tokens(deep_model, guides, plain):
    rest = REQUESTS[1] | {"output": plain[1].tokens[:9]}
    assert generate(make_engine(deep_model), rest, guides=guides)[0].tokens == plain[1].tokens[9:]


def test_a_dead_end_fails_its_request_alone_and_sends_no_wrong_token(deep_model, guides):
    engine = make_engine(deep_model, speculate="ngram")
    stuck = request([5] * 9, 20, allowed_token_ids=(5,), bans=(Ban((5,), 6),))
    failed, other = generate(engine, stuck, request([3], 20), guides=guides)
    assert engine.failures == {0: "its constraints leave no token to choose"}
    assert failed.tokens == [5] * len(failed.tokens)
    assert len(failed.tokens) <= 6
    assert other.tokens == greedy_tokens(deep_model, [3], 20)


def test_a_compiled_grammar_is_shared_only_under_one_salt(guides):
    source, before = LLMatcher.grammar_from_regex("salted"), guides._compile.cache_info().misses
    for salt in "aba":
        guides.make(SamplingParams(max_tokens=1, grammar=source, cache_salt=salt), ())
    assert guides._compile.cache_info().misses == before + 2


def test_a_bad_grammar_is_refused(guides):
    with pytest.raises(ValueError, match="the grammar is not valid"):
        guides.make(SamplingParams(max_tokens=1, grammar="start: nowhere"), ())


def test_a_grammar_that_does_not_follow_from_its_tokens_is_refused(guides):
    grammar = 'start: x "!"\nx[max_tokens=12]: /(ab)*/'
    with pytest.raises(ValueError, match="max_tokens= is not supported"):
        guides.make(SamplingParams(max_tokens=1, grammar=grammar), ())


def test_min_tokens_never_leaves_the_sampler_with_nothing(deep_model, guides):
    engine, first = make_engine(deep_model), greedy_tokens(deep_model, [3], 1)[0]
    stops = {"stop_token_ids": (first,), "min_tokens": 1}
    sure = request([3], 1, temperature=0.001, typical_p=0.5, **stops)
    nothing, other = generate(
        engine, request([3], 4, allowed_token_ids=(first,), **stops), sure, guides=guides
    )
    assert (nothing.tokens, list(engine.failures)) == ([], [0])
    assert other.tokens == [reference_logits(deep_model, [3])[-1].topk(2).indices[1].item()]


def test_typical_p_keeps_what_transformers_keeps():
    for seed, mass in enumerate((0.1, 0.5, 0.95)):
        logits = 3 * torch.randn(500, generator=torch.Generator().manual_seed(seed))
        ours = processors.process(logits, Processing(0, [], [], (), mass, 0.7))
        assert torch.equal(
            ours.isinf(), TypicalLogitsWarper(mass)(None, logits[None] / 0.7)[0].isinf()
        )


def test_an_installed_processor_sees_the_tokens_and_may_fail(
    deep_model, tmp_path, monkeypatch, request
):
    (tmp_path / "counting.py").write_text(
        "def count(logits, prompt, output, step):\n"
        "    logits[((prompt + output)[-1] + step) % 4] += 100\n"
        "    return logits\n"
    )
    (info := tmp_path / "counting-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: counting\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{processors.GROUP}]\ncount = counting:count\n")
    monkeypatch.syspath_prepend(tmp_path)
    processors.installed.cache_clear()
    request.addfinalizer(processors.installed.cache_clear)

    def counting(name, arguments):
        params = SamplingParams(
            max_tokens=20, temperature=0, processors=(Processor(name, arguments),)
        )
        return {"prompt": [0], "params": params}

    engine = make_engine(deep_model, speculate="ngram", ahead=False)
    right, _ = generate(
        engine, counting("count", '{"step": 1}'), counting("count", '{"stride": 1}')
    )
    assert right.tokens == [1, 2, 3, 0] * 5
    assert engine.load().accepted_tokens > 8
    assert "stride" in engine.failures[1]
    with pytest.raises(ValueError, match="no logits processor 'other'"):
        generate(engine, counting("other", "{}"))
