"""Reasoning and tool calls in a model's text, with no server."""

import json
from itertools import pairwise
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from baton.services.common.settings import ReasoningParser, ToolCallParser
from baton.services.gateway.reply.formats import REASONING_FORMATS, TOOL_FORMATS, think
from baton.services.gateway.reply.parser import ParserConfig, ReplyParser, parse_arguments

F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name":"g","parameters":{}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")
LONG = json.dumps({"a": '}"\\' + "x" * 300})
LONG_F = f'{{"name": "f", "arguments": {LONG}}}'
FRAGMENTS = [
    *(F, G, LONG_F, LONG, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
    *("<think>", "</think>", "f[ARGS]", '{"name": "f", "arguments": ', "<tool", "TOOL_CALLS]"),
    *('{"name": "f", "arguments": {"a": [1', ', "name": "g"}', "\\ud83d", "\\ude00", "true"),
    *'{}[],;"\\ \na<',
]


def blocks_of(pieces, syntax, reasoning, **rules):
    rules = ParserConfig(
        reasoning_format=None if reasoning == "no" else think.FORMAT,
        starts_in_reasoning=reasoning == "begun",
        tool_format=TOOL_FORMATS[syntax],
        tools={"f", "g"},
        **rules,
    )
    reply, sent = ReplyParser(rules), {}
    for number, piece in enumerate(pieces, 1):
        for block, text in reply.push(piece, last=number == len(pieces)):
            sent[block] = sent.get(block, "") + text
            if block.kind == "call":
                from_json(sent[block], allow_partial=True)  # as clients do, for each piece
    assert list(sent.items()) == [(block, block.text) for block in reply.blocks]
    assert all(call.complete == (parse_arguments(call.text) is not None) for call in reply.calls)
    return reply.blocks


def shown(blocks):
    return [(block.name or block.kind, block.text) for block in blocks]


def parse(pieces, syntax="hermes", reasoning="maybe", **rules):
    return shown(blocks_of(pieces, syntax, reasoning, **rules))


@pytest.mark.parametrize(
    ("syntax", "text", "blocks"),
    [
        ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}", [CALL_F, CALL_G]),
        ("hermes", f"A\n<tool_call>{F}</tool_call> B", [("text", "A"), CALL_F, ("text", "B")]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', [CALL_F]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', [CALL_G]),
        ("hermes", f"<tool_call>{LONG_F}</tool_call>", [("f", LONG)]),
        (
            "hermes",
            f"<think>\n<tool_call>{F}\n</think>\n\nA",
            [("reasoning", f"<tool_call>{F}"), ("text", "A")],
        ),
        ("hermes", "<think>\n\n</think>\n\nA", [("text", "A")]),
        ("hermes", "<think>Cut sh", [("reasoning", "Cut sh")]),
        ("llama3_json", f"{F}; {G}", [CALL_F, CALL_G]),
        ("llama3_json", f"<|python_tag|>{G}", [CALL_G]),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', [CALL_G]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", [CALL_F, CALL_G]),
        ("mistral", f"[TOOL_CALLS]f[ARGS]{LONG}[TOOL_CALLS]g[ARGS]{{}}", [("f", LONG), CALL_G]),
    ],
)
def test_what_models_write(syntax, text, blocks):
    assert parse([text], syntax) == parse(text, syntax) == blocks


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("hermes", " a < b <think> <tool \n"),
        ("hermes", F),
        ("hermes", "<tool_call>\nnot JSON\n</tool_call>"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": one}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", 'A <tool_call>{"name": "f", "arguments": {"a'),
        ("hermes", f"<tool_call>{LONG_F[:-1]}</tool_call>"),
        ("hermes", f"A <tool_call>{LONG_F[:-2]}, oops}}}}</tool_call> B"),
        ("llama3_json", '{"name": "Ann", "age": 3}'),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS]unknown[ARGS]{}"),
    ],
)
def test_what_does_not_parse_is_text(syntax, text):
    assert parse([text], syntax) == parse(text, syntax) == [("text", text)]


def test_reasoning_that_the_prompt_began():
    assert parse("Hm</think>A", reasoning="begun") == [("reasoning", "Hm"), ("text", "A")]


def test_one_call_only():
    assert parse(f"{G};{LONG_F};{F}", "llama3_json", parallel_calls=False) == [CALL_G]


def test_an_enforced_call_that_is_cut_short_stays_one():
    assert parse(f"<tool_call>{LONG_F[:-5]}", enforced=True) == [("f", LONG[:-4])]
    assert parse(f"<tool_call>{F[:-3]}", enforced=True) == [("f", '{"a":')]


def test_text_and_arguments_leave_as_they_are_written():
    reply = ReplyParser(
        ParserConfig(
            reasoning_format=think.FORMAT,
            tool_format=TOOL_FORMATS["hermes"],
            tools={"f"},
            enforced=True,
        )
    )
    for piece, sent in [
        ("Wait <to", ["Wait"]),
        ('ol_call>{"name": "f", "arguments": {"a": ', ['{"a":']),
        ('"x', [' "x']),
        ('y", "b": 1', ['y", "b":']),
        ("2}", [" 12"]),
    ]:
        assert [text for _, text in reply.push(piece, last=False)] == sent
        assert not reply.has_complete_call
    assert [text for _, text in reply.push("}", last=False)] == ["}"]
    assert reply.has_complete_call


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.integers(-99, 99) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(value=VALUES, escaped=st.booleans(), indent=st.sampled_from([None, 1]))
def test_all_of_any_arguments_but_the_last_brace_leaves_early(value, escaped, indent):
    arguments = json.dumps({"a": value}, ensure_ascii=escaped, indent=indent)
    text = f'<tool_call>{{"name": "f", "arguments": {arguments}'
    assert blocks_of(text, "hermes", "no", enforced=True)[0].text == arguments[:-1].rstrip("\n")


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    syntax=st.sampled_from(list(TOOL_FORMATS)),
    reasoning=st.sampled_from(["no", "maybe", "begun"]),
    fragments=st.lists(st.sampled_from(FRAGMENTS) | st.just(None), min_size=1, max_size=12),
    random=st.randoms(use_true_random=True),
)
def test_the_result_does_not_depend_on_the_cuts(syntax, reasoning, fragments, random):
    text = "".join(fragment or TOOL_FORMATS[syntax].start for fragment in fragments)
    cuts = [0, *sorted(random.choices(range(len(text) + 1), k=6)), len(text)]
    whole = parse([text], syntax, reasoning)
    enforced = parse([text], syntax, reasoning, enforced=True)
    for pieces in ([text[a:b] for a, b in pairwise(cuts)], [*text, ""]):
        assert parse(pieces, syntax, reasoning) == whole
        assert parse(pieces, syntax, reasoning, enforced=True) == enforced


def test_the_flags_offer_exactly_the_formats_that_have_a_file():
    assert set(get_args(ToolCallParser)) == {"auto", *TOOL_FORMATS}
    assert set(get_args(ReasoningParser)) == {"auto", "off", *REASONING_FORMATS}
