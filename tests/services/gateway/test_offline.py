"""`baton.LLM`, `baton run-batch`, and beam search, against transformers."""

import asyncio
import codecs
import gzip
import json
import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import baton
from baton.proto.errors import SetupError
from tests.services.gateway.support import CHAT, COMPLETIONS, HELLO, post
from tests.support.checkpoints import BOS, EOS
from tests.support.scripted import baton as command

SETTINGS = {"device": "cpu", "threads": 1, "num_blocks": 64, "speculate": "off"}
FLAGS = [
    word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)
]
PROMPT = [BOS, *range(40, 60)]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with baton.LLM(tiny_model, **SETTINGS) as llm:
        yield llm
        assert llm._local.backend.engine.load().blocks_held == 0


@pytest.fixture(scope="module")
def theirs(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)

    def generate(prompt, stops=(), **options):
        ends = [EOS, *stops]
        rows = model.generate(
            torch.tensor([prompt]), eos_token_id=ends, pad_token_id=EOS, **options
        )
        rows = [row[len(prompt) :] for row in rows.tolist()]
        return [row[: next((i + 1 for i, t in enumerate(row) if t in ends), None)] for row in rows]

    return generate


def tokens(choices):
    return [choice["token_ids"] for choice in choices]


def test_a_batch_keeps_its_order(llm, theirs):
    prompts = [PROMPT[:length] for length in (20, 3, 9)] * 30  # more than run at once
    results = llm.generate(prompts, temperature=0, max_tokens=6, return_token_ids=True)
    expected = [theirs(prompt, max_new_tokens=6) for prompt in prompts[:3]]
    assert [tokens(result.choices) for result in results] == expected * 30
    assert results[0].usage["prompt_tokens"] == 20


def test_a_list_of_prompts_does_not_hold_up_a_short_request(llm):
    async def answer(prompt, max_tokens, order):
        fields = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        run, _ = await llm._local.prepare("/v1/completions", fields)
        async for deltas in run.deltas():
            order += [max_tokens for delta in deltas if delta.finish]
            begun.set()

    async def both(order):
        many = asyncio.create_task(answer([PROMPT] * 70, 20, order))
        await begun.wait()
        await answer(PROMPT[:5], 2, order)
        await many
        return order

    begun = asyncio.Event()
    assert llm._call(both([])) == [2] + [20] * 70


def test_a_chat_with_a_grammar_and_a_stop_inside_a_running_loop(llm):
    async def ask():
        return llm.chat(HELLO, guided_regex="ab[0-9]{300}", stop="b", n=2, logit_bias={5: 1})

    (result,) = asyncio.run(ask())
    assert result.text == "a"
    assert [choice["finish_reason"] for choice in result.choices] == ["stop", "stop"]


def test_bad_requests_are_named(llm):
    with pytest.raises(ValueError, match="request 1: `prompt`"):
        llm.generate(["Hi", ""])
    with pytest.raises(TypeError, match="temprature"):
        llm.generate("Hi", temprature=0)
    with pytest.raises(ValueError, match="no token to choose"):
        llm.generate("Hi", guided_regex="a", allowed_token_ids=[0])
    assert llm.generate([]) == []


@pytest.mark.parametrize("stopping", [False, True])
@pytest.mark.parametrize(
    ("width", "n", "penalty"),
    [
        (5, 3, 0.0),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(2, 2, 1.0), (4, 4, 2.0), (4, 4, 0.8)]
        ),
    ],
)
def test_beam_search_equals_transformers(llm, theirs, stopping, width, n, penalty):
    # If likely tokens stop them, beams end at different lengths and the search stops early.
    likely = theirs(PROMPT, max_new_tokens=12, num_beams=4, num_return_sequences=4)
    stops = sorted({token for beam in likely for token in beam[2:8]})[:14] if stopping else []
    options = {"num_beams": width, "num_return_sequences": n, "length_penalty": penalty}
    expected = theirs(PROMPT, stops, max_new_tokens=12, **options)
    fields = {"best_of": width, "n": n, "length_penalty": penalty, "stop_token_ids": stops}
    (result,) = llm.generate(
        PROMPT, use_beam_search=True, max_tokens=12, return_token_ids=True, **fields
    )
    assert tokens(result.choices) == expected
    # From a penalty of 1 on, this model's longest beams win anyway.
    assert not stops or penalty >= 1 or any(len(each) < 12 for each in expected)


def test_beam_search_over_workers(tiny, theirs):
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 5, "return_token_ids": True}
    choices = post(tiny, prompt=PROMPT, logprobs=1, **fields)["choices"]
    assert tokens(choices) == theirs(PROMPT, max_new_tokens=5, num_beams=3, num_return_sequences=3)
    totals = [sum(choice["logprobs"]["token_logprobs"]) for choice in choices]
    assert totals == sorted(totals, reverse=True)


def line(name, url=COMPLETIONS, **body):
    body = {"prompt": "Grüße", "max_tokens": 2} | body
    return json.dumps({"custom_id": name, "url": url, "body": body}, ensure_ascii=False)


def test_a_batch_file_with_bad_lines_is_mended_and_resumed(tiny_model, tmp_path, caplog):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def run():
        status = command("run-batch", tiny_model, "-i", source, "-o", target, *FLAGS).exit_code
        return status, [json.loads(row) for row in target.read_bytes().splitlines()]

    good = [line("a"), line("b", CHAT, messages=HELLO, stream=True)]
    lines = [good[0], "", "{", line("a"), line("c", top_p=7), line("d", "/v1/images"), good[1]]
    source.write_bytes(codecs.BOM_UTF8 + "\r\n".join(lines).encode() + b'\r\n"\xff"\r\n\r\n')
    status, rows = run()
    failures = {row["error"]["line"]: row["custom_id"] for row in rows if row["error"]}
    assert (status, failures) == (1, {3: None, 4: "a", 5: "c", 6: "d", 8: None})
    assert "line 5: '`top_p`" in caplog.text
    answers = [row for row in rows if row["response"]]
    bodies = {row["custom_id"]: row["response"]["body"] for row in answers}
    assert bodies["a"]["usage"]["prompt_tokens"] == 1 + len("Grüße".encode())
    assert bodies["b"]["object"] == "chat.completion"

    target.write_bytes(target.read_bytes() + b'{"id":"batch_r')  # as a kill leaves it
    source.write_text("\n".join([line("c"), *good]), "utf-16")
    status, rows = run()
    assert (status, rows[:2], [row["custom_id"] for row in rows[2:]]) == (0, answers, ["c"])
    assert run() == (0, rows)

    source.write_text(line("a", max_tokens=3), "utf-8")
    for content in (target.read_bytes(), b"my notes"):
        target.write_bytes(content)
        with pytest.raises(SetupError, match="line 1 of"):
            run()
        assert target.read_bytes() == content


def test_a_gzipped_batch_with_integer_ids(tiny_model, tmp_path):
    source, target = tmp_path / "in.jsonl.gz", tmp_path / "out.jsonl"
    words = ["run-batch", tiny_model, "-i", source, "-o", target, *FLAGS]
    packed = gzip.compress("\r\n".join(map(line, [0, 7, "7"])).encode("utf-8-sig"))
    source.write_bytes(packed)
    assert command(*words).exit_code == 0
    answers = target.read_bytes()
    assert {json.loads(row)["custom_id"] for row in answers.splitlines()} == {0, 7, "7"}
    assert command(*words).exit_code == 0
    source.write_bytes(packed[:-10])
    with pytest.raises(SetupError, match="not a whole gzip file"):
        command(*words)
    assert target.read_bytes() == answers


def test_a_batch_is_not_resumed_with_other_weights_or_settings(tiny_model, tmp_path, monkeypatch):
    def run(*flags):
        return command("run-batch", "model", "-i", source, "-o", target, *FLAGS, *flags).exit_code

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("a"), "utf-8")
    for folder in ("one", "two"):
        shutil.copytree(tiny_model, tmp_path / folder / "model")
    monkeypatch.chdir(tmp_path / "one")
    assert run() == 0
    answers = target.read_bytes()
    assert run("--max-num-seqs", 2) == 0

    def refused(*flags):
        with pytest.raises(SetupError, match="these weights and settings"):
            run(*flags)

    refused("--load-format", "dummy")
    refused("--chat-template", "{{ messages }}")
    refused("--tokenizer", tiny_model)
    refused("--tool-call-parser", "hermes")
    monkeypatch.chdir(tmp_path / "two")
    refused()
    monkeypatch.chdir(tmp_path / "one")
    os.utime("model/model.safetensors", (0, 0))
    refused()
    assert target.read_bytes() == answers


def test_a_grammar_may_spell_an_added_token(llm):
    for text, shape in [
        ("<s>a</s>", {"guided_choice": ["<s>a</s>"]}),
        ("a<s>", {"guided_regex": "a<s>"}),
        ('"<s>"', {"guided_json": {"const": "<s>"}}),
    ]:
        assert llm.generate("Hi", **shape)[0].text == text


def test_the_parsers_can_be_chosen(tiny_model):
    parsers = {"tool_call_parser": "mistral", "reasoning_parser": "think"}
    with baton.LLM(tiny_model, **SETTINGS, **parsers) as llm:
        template = llm._local.pipeline.template
        assert (template.tool_format.name, template.reasoning_format.name) == ("mistral", "think")
