"""The formats, against the templates that their makers published."""

import random
import re

import pytest

from baton.services.gateway.api.messages import tool_call
from baton.services.gateway.reply.formats import find_reasoning_format, find_tool_format
from baton.services.gateway.request import Chat
from tests.services.gateway.prompt.support import Judge
from tests.services.gateway.prompt.test_histories import load
from tests.services.gateway.reply.support import (
    CALLS,
    PUBLISHED,
    TOOLS,
    config_for,
    cut_up,
    parse,
    shown,
)
from tests.support.templates import template, template_names

CASES = [
    pytest.param(case, id=case.template, marks=[pytest.mark.slow] * ("/" in case.template))
    for case in PUBLISHED
]


def recognised(source, tokens=()):
    found = find_tool_format("auto", source, tokens), find_reasoning_format("auto", source, tokens)
    return tuple(each and each.name for each in found)


@pytest.mark.parametrize("case", CASES)
def test_what_a_template_renders_parses_back(case):
    assert recognised(template(case.template)) == (case.tools, case.reasoning)
    _, reply = case.rendered()
    for enforced in (False, True):
        config = case.config(enforced=enforced)
        assert parse(reply, config) == case.blocks
        for seed in range(5):
            assert shown(cut_up(reply, random.Random(seed)), config) == case.blocks


def calls_in_history(source):
    """The calls that the parser finds where Baton has put `CALLS` into a prompt."""
    loaded, _ = load(source)
    calls = [tool_call(f"abcdefgh{n}", *call) for n, call in enumerate(CALLS)]
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each["id"], "content": "Done"} for each in calls),
    ]
    tools = [{"name": k, "description": "", "parameters": v} for k, v in TOOLS.items()]
    text = loaded.render(Chat(messages=messages, tools=tools)).text.rpartition("Hello")[2]
    blocks = parse(text, config_for(loaded.tool_format.name, "off"))
    return [block for block in blocks if block[0] != "text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        # These three have no place for a call, so Baton writes it.
        "hub/HuggingFaceTB/SmolLM3-3B",
        "lc/ibm-granite-granite-3.3-2B-Instruct",
        "phi4_mini",
        "lc/NVIDIA-Nemotron-Nano-v2",  # it writes an earlier turn otherwise than the last
    ],
)
def test_the_calls_of_a_history_parse_back(name):
    assert calls_in_history(template(name)) == CALLS


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("case", CASES)
def test_the_grammar_accepts_what_a_template_renders(case, markers):
    _, reply = case.rendered()
    judge = Judge(case.config(enforced=True), markers)
    assert judge.accepts(reply)
    assert not judge.accepts(reply.replace("-3", "1.5"))
    assert not judge.accepts(reply.replace("edit", "exit"))


@pytest.mark.parametrize(
    ("names", "tools"),
    [
        ("qwen2_5(_base|_v2)?|qwen3(_v2|_vl|_instruct.*|_thinking.*)?", "hermes"),
        (r"qwen3_(\d|coder).*|nemotron_3.*", "qwen3_coder"),
        ("glm.*|laguna.*", "glm45"),
        ("gemma4.*", "gemma4"),
        ("mistral_(large|medium).*", "mistral"),
        ("llama3_[12]", "llama3_json"),
        ("deepseekv3(_v[234])?", "deepseek_v3"),
        ("deepseekv3_v[56]", "deepseek_v31"),
        ("deepseekv4_1.*", "deepseek_v41"),
        ("phi4_mini", "phi4_mini_json"),
        ("lfm2(_v2|_2_5.*)?", "lfm2"),
        ("gemma3?|llama3|mistral|phi3.*|qwen2|smollm2", None),
    ],
)
def test_every_revision_of_a_familys_template_is_recognised(names, tools):
    chosen = [name for name in template_names() if re.fullmatch(names, name)]
    assert {recognised(template(name))[0] for name in chosen} == {tools}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("hub/HuggingFaceTB/SmolLM3-3B", ("hermes", "think")),
        ("hub/ibm-granite/granite-3.1-1b-a400m-instruct", ("granite", None)),
        ("lc/ibm-granite-granite-3.3-2B-Instruct", ("granite", "granite33")),
        ("lc/Kimi-K2-Thinking", ("kimi_k2", "think")),
        ("lc/mistralai-Ministral-3-14B-Reasoning-2512", ("mistral", "mistral")),
        ("lc/NousResearch-Hermes-3-Llama-3.1-8B-tool_use", ("hermes", None)),
        ("lc/NVIDIA-Nemotron-Nano-v2", ("nemotron_json", "think")),
    ],
)
def test_other_templates_are_recognised(name, formats):
    assert recognised(template(name)) == formats


def test_the_tokenizer_decides_only_where_the_template_is_silent():
    assert recognised("", {"<|action_start|>", "<|plugin|>"}) == ("internlm", None)
    assert recognised("", {"<|tool_call|>", "<|/tool_call|>"}) == ("phi4_mini_json", None)
    assert recognised("", {"<|python_tag|>", "<tool_call>", "</think>"}) == ("hermes", "think")
    assert recognised(template("qwen3_coder"), {"<tool_call>"})[0] == "qwen3_coder"
