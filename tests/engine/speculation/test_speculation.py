"""Every proposer drafts what it should, and none changes a token."""

import json
import shutil
from itertools import count

import pytest
import torch

from baton.engine.speculation import drafter, policy
from baton.engine.speculation.costs import Curve
from baton.engine.speculation.drafter import _batches
from baton.engine.speculation.policy import Speculator
from baton.proto.control import Generate
from baton.proto.errors import SetupError
from baton.proto.steps import Span
from tests.engine.support import generate, make_engine, random_prompt, record_drafts, request
from tests.support.checkpoints import save_tiny_llama
from tests.support.oracle import greedy_tokens

WITH_WEIGHTS = ["draft", "eagle", "eagle-3", "mlp", "tied mlp"]
# With few tokens to choose from, even a random head is often right.
NARROW = {"logit_bias": {3: 12.0, 4: 12.0}}
REQUESTS = [
    request(random_prompt(1, 0), 30),
    request(random_prompt(17, 1), 30, logprobs=2, **NARROW),
    request(random_prompt(40, 2), 30, temperature=0.8, top_k=20, seed=1),
    request(random_prompt(33, 3), 30, n=3, temperature=2.0, seed=2, **NARROW),
    request(random_prompt(8, 4), 30, frequency_penalty=0.4, repetition_penalty=1.1, **NARROW),
    request(random_prompt(8, 5), 30, stop_token_ids=(4,), min_tokens=11, **NARROW),
]


def engine_with(name, model, drafts, **settings):
    if name in ("off", "ngram", "auto"):
        return make_engine(model, speculate=name, **settings)
    kind, draft = drafts[name]
    return make_engine(model, speculate=kind, draft_model=str(draft.folder), **settings)


@pytest.fixture(scope="module")
def plain(deep_model):
    answers = generate(make_engine(deep_model, ahead=False, decode_steps=1), *REQUESTS)
    assert answers[0].tokens == greedy_tokens(deep_model, REQUESTS[0]["prompt"], 30)
    return answers


@pytest.mark.parametrize("name", ["off", "ngram", "auto", *WITH_WEIGHTS])
@pytest.mark.parametrize(
    "settings",
    [{"ahead": False}, {"decode_steps": 4}, {"num_blocks": 7, "max_num_batched_tokens": 20}],
    ids=["plain", "multi-step", "tight"],
)
def test_the_text_is_the_same(deep_model, drafts, plain, name, settings):
    engine = engine_with(name, deep_model, drafts, **settings)
    for answer, wanted in zip(generate(engine, *REQUESTS), plain, strict=True):
        assert (answer.choices, answer.finish) == (wanted.choices, wanted.finish)
        values = [[each.value for each in a.logprobs] for a in (answer, wanted)]
        assert values[0] == pytest.approx(values[1], abs=1e-4)
    load = engine.load()
    assert (load.preemptions > 0) == ("num_blocks" in settings)
    if name not in ("off", "auto"):
        assert 0 < load.accepted_tokens < load.draft_tokens
        assert load.accepted_by_position == sorted(load.accepted_by_position, reverse=True)


@pytest.mark.parametrize("name", WITH_WEIGHTS)
@pytest.mark.parametrize("pauses", [False, True])
def test_drafts_equal_an_independent_forward(deep_model, drafts, name, pauses, monkeypatch):
    if pauses:  # a long one and short ones, as under a load that comes and goes
        choose, calls = Speculator.choose, count()

        def sometimes(*arguments):
            return {} if next(calls) in (*range(3, 25), 27, 30, 31) else choose(*arguments)

        monkeypatch.setattr(Speculator, "choose", sometimes)
    engine = engine_with(name, deep_model, drafts, max_num_batched_tokens=24, decode_steps=1)
    seen, prompt = record_drafts(engine), random_prompt(35, 6)
    generate(engine, request(prompt, 50 if pauses else 12), request(prompt[:2], 8))
    generate(engine, request([*prompt, 7], 8, n=2))  # from the prefix cache, and forked
    assert len(seen) > 8
    for tokens, drafted in seen:
        assert drafted == drafts[name][1].drafts(tokens, len(drafted))


def test_a_model_that_drafts_for_itself_is_always_right_when_sampling(deep_model):
    engine = make_engine(deep_model, ahead=False, speculate="draft", draft_model=str(deep_model))
    generate(engine, request([1, 2], 41, temperature=1.0, seed=3, presence_penalty=1.0))
    assert engine.load().accepted_by_position == engine.load().drafted_by_position == [8] * 4


@pytest.mark.parametrize(
    ("stop_at", "max_tokens", "length", "reason"), [(2, 5, 3, "stop"), (4, 3, 3, "length")]
)
def test_the_earlier_of_a_stop_and_the_limit_ends_a_run(
    deep_model, stop_at, max_tokens, length, reason
):
    greedy = greedy_tokens(deep_model, [9, 8], 6)
    engine = make_engine(deep_model, speculate="draft", draft_model=str(deep_model))
    (answer,) = generate(engine, request([9, 8], max_tokens, stop_token_ids=(greedy[stop_at],)))
    assert (answer.tokens, answer.finish) == (greedy[:length], {0: reason})
    assert len(answer.outputs) == 2


@pytest.mark.parametrize("name", ["ngram", "draft"])
def test_two_prompts_that_fill_the_pool_exactly_both_finish(deep_model, drafts, name):
    prompts = [random_prompt(8, seed) * 4 for seed in range(2)]
    engine = engine_with(name, deep_model, drafts, num_blocks=4)
    answers = generate(engine, *(request(prompt, 20) for prompt in prompts))
    assert [a.tokens for a in answers] == [greedy_tokens(deep_model, p, 20) for p in prompts]


def test_multi_step_streams_each_token_and_schedules_once_a_run(deep_model, monkeypatch):
    engine, passes, choose = make_engine(deep_model, decode_steps=8), count(), Speculator.choose
    monkeypatch.setattr(Speculator, "choose", lambda *a: (next(passes), choose(*a))[1])
    (answer,) = generate(engine, request([1, 2, 3], 33))
    assert [len(output.tokens) for output in answer.outputs] == [1] * 33
    assert next(passes) == 1 + 32 // 8


def test_a_draft_that_does_not_fit_is_refused_with_the_reason(
    deep_model, tiny_model, drafts, tmp_path
):
    def refusal(draft, model=deep_model, speculate="auto"):
        with pytest.raises(SetupError, match="cannot draft with") as raised:
            make_engine(model, speculate=speculate, draft_model=str(draft))
        return str(raised.value)

    wide = save_tiny_llama(tmp_path / "wide", hidden_size=128)
    deep_wide = save_tiny_llama(tmp_path / "deep-wide", hidden_size=128, num_hidden_layers=3)
    other_ids = shutil.copytree(tiny_model, tmp_path / "other-ids")
    tokenizer = json.loads((other_ids / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other_ids / "tokenizer.json").write_text(json.dumps(tokenizer))

    (save_tiny_llama(tmp_path / "big", vocab_size=300) / "tokenizer.json").unlink()
    assert "vocabulary is 300" in refusal(tmp_path / "big")
    assert "tokenizer" in refusal(other_ids)
    assert "hidden size is 64, and the model's is 128" in refusal(drafts["eagle"][1].folder, wide)
    assert "hidden size is 64" in refusal(drafts["mlp"][1].folder, wide)
    assert "target's hidden size is 64" in refusal(drafts["eagle-3"][1].folder, deep_wide)
    assert "at least 3 layers" in refusal(drafts["eagle-3"][1].folder, tiny_model)
    assert "it is an MLP speculator" in refusal(drafts["mlp"][1].folder, speculate="eagle")


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_vocabularies_may_be_padded_differently(tiny_model, tmp_path, padded):
    wide = save_tiny_llama(tmp_path, vocab_size=320)
    target, draft = (wide, tiny_model) if padded == "target" else (tiny_model, wide)
    engine = make_engine(target, speculate="draft", draft_model=str(draft))
    prompt = [5, 319 if padded == "target" else 6]
    assert generate(engine, request(prompt))[0].tokens == greedy_tokens(target, prompt, 24)
    assert engine.load().draft_tokens > 0


def test_auto_with_a_draft_model_changes_no_token(deep_model, drafts, plain):
    engine = make_engine(deep_model, speculate="auto", draft_model=str(drafts["draft"][1].folder))
    costs = engine.model.costs  # this draft is as large as its target, so it would never pay
    costs.draft_pass = Curve({1: float(costs.forward(1)) / 100})
    assert [a.choices for a in generate(engine, *REQUESTS)] == [a.choices for a in plain]
    assert engine.load().accepted_tokens > 0


@torch.inference_mode()
def priced(model, drafts, name, **settings):
    """`auto`, which will not draft until `draft_pass` is made cheap. Unwritten KV is NaN."""
    folder = str(drafts[name][1].folder)
    engine = make_engine(model, speculate="auto", draft_model=folder, num_blocks=64, **settings)
    costs = engine.model.costs
    costs.forward, costs.draft_pass = Curve({1: 1e-9, 64: 1e-9}), Curve({1: 1e3})
    costs.draft_kv_share = 0
    engine.model.runner.rank.cache["draft"].fill_(torch.nan)
    return engine


@pytest.mark.parametrize("name", ["draft", "eagle"])
def test_a_prefix_is_cached_unread_and_read_when_drafts_pay(deep_model, drafts, name, monkeypatch):
    monkeypatch.setattr(policy, "READS_A_STEP", 100)
    monkeypatch.setattr(drafter, "_READ_AT_ONCE", 30)
    engine, prompt = priced(deep_model, drafts, name), random_prompt(120, 7)
    prompt += generate(engine, request(prompt, 20))[0].tokens
    assert engine.model.runner.rank.cache["draft"].isnan().all()

    engine.model.costs.draft_pass, seen = Curve({1: 0.0}), record_drafts(engine)
    (answer,) = generate(engine, request(prompt, 12, n=2))
    assert answer.outputs[0].cached_tokens == 128
    assert len(seen) > 2
    for tokens, drafted in seen:
        assert drafted == drafts[name][1].drafts(tokens, len(drafted))
    assert engine.cache.draft.num_read(*engine.find_kv(prompt, "")) == 128


def test_a_prompt_that_is_handed_over_is_read_with_its_cached_prefix(deep_model, drafts):
    engine = priced(deep_model, drafts, "draft", max_num_batched_tokens=32)
    generate(engine, request(prefix := random_prompt(40, 8), 1))
    seq = engine.sequence_for(Generate(job=0, **request(prefix + random_prompt(56, 9), 5)))
    seq.hands_over = True
    engine.submit(seq)
    for sent in (64, 96):
        engine.step()
        assert (seq.cached_tokens, seq.num_computed_tokens + seq.num_in_flight_tokens) == (32, sent)
        assert (
            not engine.model.runner.rank.cache["draft"][
                :, :, seq.block_table.groups[0][: sent // 16]
            ]
            .isnan()
            .any()
        )


def test_a_run_ends_when_a_request_arrives(deep_model):
    engine, steps = make_engine(deep_model, decode_steps=50), []
    engine.submit(engine.sequence_for(Generate(job=0, **request([1], 100))))
    while (outputs := engine.step()) is not None:
        steps += [{output.job for output in outputs}] if outputs else []
        if outputs and len(steps) == 5:
            engine.submit(engine.sequence_for(Generate(job=1, **request([2], 1))))
    assert steps.index({0, 1}) == 6  # after the step that was in flight


@pytest.mark.parametrize("name", ["draft", "eagle", "mlp"])
def test_a_cancel_in_mid_flight_leaves_the_next_request_alone(deep_model, drafts, plain, name):
    engine = engine_with(name, deep_model, drafts, decode_steps=3, num_blocks=8, max_num_seqs=1)
    for advances in range(1, 6):
        engine.submit(seq := engine.sequence_for(Generate(job=0, **REQUESTS[2])))
        for _ in range(advances):
            engine.step()
        engine.cancel(seq.job)
        assert generate(engine, REQUESTS[2])[0].tokens == plain[2].tokens


def test_a_draft_that_catches_up_knows_the_exact_context_of_each_part():
    second_chunk = Span(0, -300, 100, 200, is_prompt=True)  # of 400 tokens, none of them read
    second_chunk.draft_lag, second_chunk.draft_reads = 400, 200
    parts = [(s.offset, s.count, s.context) for (s,) in _batches([second_chunk], 128)]
    assert parts == [(-400, 128, 128), (-272, 72, 200)]
