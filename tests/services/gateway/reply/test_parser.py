"""Reasoning and tool calls in a model's text, with no server."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from baton.services.gateway.reply.calls.reader import HELD_CHARACTERS
from baton.services.gateway.reply.calls.writer import write_calls
from baton.services.gateway.reply.formats import find_tool_format
from baton.services.gateway.reply.parser import ReplyParser
from tests.services.gateway.reply.support import (
    ARGUMENTS,
    CALLS,
    TOOL_FORMATS,
    blocks_of,
    config_for,
    cut_up,
    parse,
    shown,
    written,
)

F, G = '{"name": "f", "arguments": {"a": 1}}', '{"name":"g","parameters":{}}'
CALL_F, CALL_G = ("f", {"a": 1}), ("g", {})
TAGGED_F = f"<tool_call>{F}</tool_call>"
LONG = {"a": '}"\\' + "x" * 300}
LONG_F = json.dumps({"name": "f", "arguments": LONG})
FILE = "".join(f'line {number}: "é" <b>\\\n' for number in range(60))
EVERY_FORMAT = pytest.mark.parametrize("name", TOOL_FORMATS)


def small(name="hermes", reasoning="think", **fields):
    return config_for(name, reasoning, tools={"f": {}, "g": {}}, **fields)


@pytest.mark.parametrize(
    ("name", "text", "blocks"),
    [
        ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}", [CALL_F, CALL_G]),
        ("hermes", f"A\n{TAGGED_F} B", [("text", "A"), CALL_F, ("text", "B")]),
        ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', [CALL_F]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', [CALL_G]),
        ("hermes", f"<tool_call>{LONG_F}</tool_call>", [("f", LONG)]),
        ("hermes", f"<tool_call>[{F}, {G}]</tool_call>", [CALL_F, CALL_G]),
        ("hermes", f"Use <tool_call>: {TAGGED_F}", [("text", "Use <tool_call>:"), CALL_F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "x\ny",}}', [("f", {"a": "x\ny"})]),
        ("llama3_json", f"{F}; {G}", [CALL_F, CALL_G]),
        ("llama3_json", f"<|python_tag|>{G}", [CALL_G]),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', [CALL_G]),
        ("llama4_json", f"<|python_start|><|python_end|>{F}{G}", [CALL_F, CALL_G]),
        ("llama4_pythonic", "<|python_start|>[f(a=1)]<|python_end|>", [CALL_F]),
        ("pythonic", "[f(a=1), g()] Done", [CALL_F, CALL_G, ("text", "Done")]),
        (
            "pythonic",
            r"""[f(a='''x'y''', b="\d\x41\101\U0001F600\'", c={'k': [None, True]},)]""",
            [("f", {"a": "x'y", "b": "\\dAA😀'", "c": {"k": [None, True]}})],
        ),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", [CALL_F, CALL_G]),
        ("mistral", f"[TOOL_CALLS][{F}, oops]", [CALL_F, ("text", ", oops]")]),
        (
            "mistral",
            'A[TOOL_CALLS]f[ARGS]{"a":1}[TOOL_CALLS]g[ARGS]{}',
            [("text", "A"), CALL_F, CALL_G],
        ),
        ("granite", f"<|tool_call|>[{F}]", [CALL_F]),
        ("phi4_mini_json", f"<|tool_call|>[{F}]<|/tool_call|>", [CALL_F]),
        ("phi4_mini_json", f"functools[{F}, {G}]", [CALL_F, CALL_G]),
        ("internlm", f"A<|action_start|> <|plugin|>\n{G}<|action_end|>", [("text", "A"), CALL_G]),
        ("jamba", f"<tool_calls>[\n    {F},\n    {G}\n]</tool_calls>", [CALL_F, CALL_G]),
        ("nemotron_json", f"<TOOLCALL>[{F}]</TOOLCALL>", [CALL_F]),
        ("gemma4", '<|tool_call>call:f{a b:<|"|>"\\<|"|>}<tool_call|>', [("f", {"a b": '"\\'})]),
    ],
)
def test_what_models_write(name, text, blocks):
    assert parse(text, small(name)) == blocks


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " a < b <think> <tool \n"),
        ("hermes", F),
        ("hermes", "<tool_call>\nnot JSON\n</tool_call>"),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        *(
            ("hermes", f'A <tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call> B')
            for arguments in (
                *('{"a": one}', "[1]", '{"a": 1e999}', r'{"a": "\ud83d"}', r'{"a": "\q"}'),
                '{"a": ' + "[" * 200 + "]" * 200 + "}",
                '{"a": 1}, "name": "g"',
            )
        ),
        ("hermes", 'A <tool_call>{"name": "f", "arguments": {"a'),
        ("hermes", f"<tool_call>{LONG_F[:-1]}</tool_call>"),
        ("hermes", f"A <tool_call>{LONG_F[:-2]}, oops}}}}</tool_call> B"),
        ("llama3_json", '{"name": "Ann", "age": 3}'),
        ("llama3_json", '{"name": "f", "description": "Its own", "parameters": {}}'),
        ("llama3_json", f"Like {F}"),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("pythonic", "[1, 2] and [f(a=1)]"),
        ("pythonic", "[f(1)]"),
        ("pythonic", "[f(a=b)]"),
        ("mistral", "[TOOL_CALLS]unknown[ARGS]{}"),
        ("glm45", "<tool_call>f"),
        (
            "glm45",
            "<tool_call>h<arg_key>a</arg_key><arg_value><tool_call>g</tool_call></arg_value>",
        ),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n1\n</function>\n</tool_call>"),
    ],
)
def test_what_does_not_parse_is_text(name, text):
    assert parse(text, small(name)) == [("text", text)]


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("<think>\n\n</think>\n\nA", [("text", "A")]),
        ("<think>Cut sh", [("reasoning", "Cut sh")]),
        (f"<think>\n{TAGGED_F}\n</think>\n\nA", [("reasoning", TAGGED_F), ("text", "A")]),
        (f"<think>{TAGGED_F}</think>", [("reasoning", TAGGED_F)]),
        (f"<think>In <tool_call>.</think>{TAGGED_F}", [("reasoning", "In <tool_call>."), CALL_F]),
        (
            "<think>End with `</think>`.</think>A",
            [("reasoning", "End with `</think>`."), ("text", "A")],
        ),
        ("<think>`a`</think>```b", [("reasoning", "`a`"), ("text", "```b")]),
        ("<think>A</think>Say </think>", [("reasoning", "A"), ("text", "Say </think>")]),
        (
            f'<think><tool_call>{{"name": "f</think>{TAGGED_F}',
            [("reasoning", '<tool_call>{"name": "f'), CALL_F],
        ),
        (f"<think>So:\n{TAGGED_F}\n{TAGGED_F}\n", [("reasoning", "So:"), CALL_F, CALL_F]),
        (f"<think>{TAGGED_F} is unwise.", [("reasoning", f"{TAGGED_F} is unwise.")]),
        (f"<think>{TAGGED_F} No: <tool_call>{G}", [("reasoning", f"{TAGGED_F} No:"), CALL_G]),
    ],
)
def test_thoughts(text, blocks):
    assert parse(text, small()) == blocks
    assert parse(text.removeprefix("<think>"), small(starts_in_reasoning=True)) == blocks
    rest = [block for block in blocks if block[0] != "reasoning"]
    assert parse(text, small(include_reasoning=False)) == rest


def test_a_call_in_a_thought_that_is_cut_off_is_a_draft():
    assert parse(f"<think>{TAGGED_F}", small(), "length") == [("reasoning", TAGGED_F)]


def test_tags_around_the_answer():
    text = "<think>Hm</think><response>A </response>"
    assert parse(text, small("granite", "granite33")) == [("reasoning", "Hm"), ("text", "A ")]


THOUGHT, NEXT = "<|channel|>analysis<|message|>Hm", "<|end|><|start|>assistant"
HM = ("reasoning", "Hm")


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        (f"{THOUGHT}{NEXT}<|channel|>final<|message|>A<|return|>", [HM, ("text", "A")]),
        (f"{THOUGHT}{NEXT}{THOUGHT}{NEXT}", [("reasoning", "Hm\nHm")]),
        (f"{THOUGHT} <|end|> it", [("reasoning", "Hm <|end|> it")]),
        ("<|channel|>final <|constrain|>json<|message|>{}", [("text", "{}")]),
        ("<|channel|>final A", [("text", "A")]),
        ("A", [("text", "A")]),
        (
            f"<|channel|>commentary<|message|>A{NEXT} to=functions.g<|channel|>x<|message|>{{}}",
            [("text", "A"), CALL_G],
        ),
        ('<|channel|>analysis to=functions.f code<|message|>{"a":1}<|call|>', [CALL_F]),
        (text := "<|channel|>analysis to=python<|message|>print(1)", [("text", text)]),
        (text := " to=functions.f<|channel|>commentary<|message|>{a}", [("text", text)]),
    ],
)
def test_harmony(text, blocks):
    assert parse(text, small("openai", "openai_gptoss")) == blocks


@EVERY_FORMAT
def test_each_layout_reads_what_it_writes(name):
    config = config_for(name)
    calls = CALLS[:1] if config.has_channels else CALLS
    for layout in config.tool_format.layouts:
        assert parse(write_calls(layout, calls), config) == calls
    if not config.has_channels:
        assert parse(written(name, CALLS), config_for(name, parallel_calls=False)) == CALLS[:1]


@EVERY_FORMAT
def test_a_string_may_spell_the_formats_tags(name):
    config = config_for(name)
    tags = [each for each in config.markers if each != '<|"|>']  # which Gemma cannot escape
    calls = [("edit", {"text": " x ".join(["", *tags, ""]), "zip": written(name, [("now", {})])})]
    assert parse(written(name, calls), config) == calls


@EVERY_FORMAT
def test_long_arguments_leave_as_they_are_written(name):
    text, reply = written(name, [("edit", {"text": FILE})]), ReplyParser(config_for(name))
    reply.push(text[: text.index("line 10")])
    assert not reply.blocks
    reply.push(text[text.index("line 10") : text.index("line 50") + 7])
    assert reply.calls[0].text.endswith("line 50")
    assert not reply.has_complete_call
    reply.push(text[text.index("line 50") + 7 :], "stop")
    assert json.loads(reply.calls[0].text) == {"text": FILE}


@pytest.mark.parametrize("enforced", [False, True])
@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_coder", "minimax_m2", "gemma4", "pythonic", "openai"]
)
def test_a_call_that_is_cut_off_is_text_unless_it_has_begun_to_stream(name, enforced):
    arguments = ARGUMENTS | {"text": "x" * HELD_CHARACTERS}
    text, config = written(name, [("edit", arguments)]), config_for(name, enforced=enforced)
    whole = json.dumps(arguments)
    first, last = text.index("count"), text.index("xxx") + HELD_CHARACTERS
    for end in [*range(first, text.index("xxx"), 3), *range(last, len(text))]:
        blocks = shown([text[:end]], config, "length")
        assert shown(cut_up(text[:end], random.Random(end)), config, "length") == blocks
        if end < last and not enforced:
            assert blocks == [("text", text[:end])]
        else:
            ((called, given),) = blocks
            assert called == "edit"
            assert given == arguments or whole[:-1].startswith(given)


def test_a_long_call_that_breaks_is_text_and_its_fragment_never_parses():
    text = "A\n" + written("hermes", [("edit", {"text": FILE})]).replace('59: \\"', '59: "')
    assert shown([text], config_for()) == [("text", text)]
    before, (name, fragment), after = shown(text, config_for())
    assert (name, before[1] + after[1]) == ("edit", text)
    with pytest.raises(json.JSONDecodeError):
        json.loads(fragment)
    assert from_json(fragment, allow_partial=True) == {}


def test_a_long_call_may_lack_its_outer_brace():
    text = written("hermes", [("edit", {"text": FILE})]).replace("}}", "}")
    assert parse(text, config_for()) == [("edit", {"text": FILE})]


def test_under_a_grammar_all_arguments_leave_as_they_are_written():
    reply = ReplyParser(small(enforced=True))
    for piece, sent in [
        ("Wait <to", ["Wait"]),
        ('ol_call>{"name": "f", "arguments": {"a": ', ['{"a": ']),
        ('"x', ['"x']),
        ('y", "b": 1', ['y", "b": ']),
        ("2}", ["12"]),
    ]:
        assert [text for _, text in reply.push(piece)] == sent
        assert not reply.has_complete_call
    assert [text for _, text in reply.push("}")] == ["}"]
    assert reply.has_complete_call


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.integers(-99, 99) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(value=VALUES, escaped=st.booleans(), indent=st.sampled_from([None, 1]))
def test_any_value_in_json_or_python(value, escaped, indent):
    call = json.dumps({"name": "f", "arguments": {"a": value}}, ensure_ascii=escaped, indent=indent)
    assert parse(f"<tool_call>{call}", small(enforced=True)) == [("f", {"a": value})]
    assert parse(f"[f(a={value!r})]", small("pythonic")) == [("f", {"a": value})]


@EVERY_FORMAT
def test_the_result_does_not_depend_on_the_cuts(name):
    """On replies that are spliced at random from calls, markers and punctuation."""
    layouts, rng = find_tool_format(name).layouts, random.Random(name)
    texts = [write_calls(layout, calls) for layout in layouts for calls in (CALLS, CALLS[1:])]
    loose = [*config_for(name).markers, "\\ud83d", "true", "`</think>`", *'{}[](),;"\\ \n<']
    kinds = set()
    for _ in range(60):
        parts = []
        for _ in range(rng.randint(1, 4)):
            text, cut = rng.choice(texts), rng.randrange(80)
            parts += [rng.choice([text, text, text[:cut], text[-cut:]]), *rng.sample(loose, 2)]
        text, finish = "".join(parts[: rng.randint(1, 12)]), rng.choice(["stop", "length"])
        config = config_for(name, starts_in_reasoning=rng.random() < 0.3)
        whole = blocks_of([text], config, finish)
        kinds |= {block.kind for block in whole}
        assert shown(cut_up(text, rng), config, finish) == parse(text, config, finish)
    assert kinds == {"reasoning", "text", "call"}
