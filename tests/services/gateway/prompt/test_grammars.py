"""The grammars that reach a worker, judged by llguidance itself."""

import asyncio
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton.proto.sampling import Ban, Processor
from baton.services.gateway.errors import ApiError
from baton.services.gateway.prompt.grammar.compiler import GrammarCompiler
from baton.services.gateway.prompt.grammar.rules import Part
from tests.services.gateway.support import CHAT, COMPLETIONS, HELLO, WEATHER, post
from tests.support.checkpoints import EOS

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
TIME = {"name": "time"}
TOOLS = [{"function": WEATHER}, {"function": TIME}]
STRICT = [{"function": WEATHER | {"strict": True}}, {"function": TIME}]
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
OSLO, BAD_CITY = CALL % ("weather", '{"city": "Oslo"}'), CALL % ("weather", '{"city": 7}')
NOW = CALL % ("time", "{}")
PROMPTS = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HELLO},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/generate": {"inputs": "Hi"},
}


def accepts(cluster, grammar, text):
    tokenizer = LLTokenizer(cluster.tokenizer.to_str(), eos_token=EOS)
    matcher, tokens = LLMatcher(tokenizer, grammar, log_level=0), cluster.encode(text)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def check(cluster, path, fields, good, bad):
    post(cluster, path, **PROMPTS[path] | fields)
    grammar = cluster.worker.requests[-1].params.grammar
    assert [text for text in good + bad if accepts(cluster, grammar, text)] == good


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": AGE}}}),
        (CHAT, {"response_format": {"type": "json_object", "value": AGE}}),
        (COMPLETIONS, {"guided_json": "\ufeff" + json.dumps(AGE)}),
        (COMPLETIONS, {"structured_outputs": {"json": AGE, "regex": None}}),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "schema": AGE}}}),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema", "schema": AGE}}}),
        ("/v1/messages", {"output_format": {"type": "json_schema", "schema": AGE}}),
        ("/generate", {"parameters": {"grammar": {"type": "json", "value": AGE}}}),
        (
            "/generate",
            {"parameters": {"grammar": {"type": "json_schema", "value": {"schema": AGE}}}},
        ),
    ],
)
def test_each_way_to_give_a_schema(scripted, path, fields):
    good = ['{"age":3}', '{\n  "age": 3\n}']
    check(scripted, path, fields, good, ["{}", '{"age":"3"}', '{"age":  3}', '{\n\n"age":3}'])


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, ['{"a": [1]}'], ["[]"]),
        (
            {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
            ['{"a":1}'],
            ["{ }"],
        ),
        (
            {
                "response_format": {"type": "json_object"},
                "structured_outputs": {"disable_any_whitespace": True},
            },
            ['{"a":1}'],
            ["{ }"],
        ),
        ({"guided_json": {"const": None}, "max_tokens": 9.0}, ["null"], ["1"]),
        ({"guided_json": True, "guided_whitespace_pattern": " {1,3}"}, ["[   ]"], ["[    ]"]),
        ({"guided_regex": "a/b+"}, ["a/bb"], ["a/"]),
        ({"guided_choice": ['say "é"', "😀"]}, ['say "é"', "😀"], ["say"]),
        ({"guided_grammar": '\ufeffroot ::= "a" b\r\n\r\nb ::= [0-9]+\r\n'}, ["a12"], ["a"]),
        ({"structured_outputs": {"grammar": 'start: "(" start? ")"'}}, ["(())"], ["(()"]),
    ],
)
def test_other_shapes(scripted, fields, good, bad):
    check(scripted, COMPLETIONS, fields, good, bad)


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_regex": "a"}, ["a", "<think>\nHm.\n</think>\n\na"], ["Hm. a", "<think>a"]),
        (
            {"guided_regex": "a", "chat_template_kwargs": {"opening": "<think>"}},
            ["Hm</think>a"],
            ["a"],
        ),
        (
            {"tools": TOOLS, "tool_choice": "required"},
            [OSLO, f"{NOW}\n{OSLO}"],
            ["", "No", BAD_CITY],
        ),
        (
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            [NOW],
            [f"{NOW}\n{NOW}"],
        ),
        (
            {"tools": TOOLS, "tool_choice": {"function": TIME}},
            [NOW],
            [OSLO, CALL % ("time", '{"a":1}')],
        ),
        ({"tools": STRICT}, ["No", OSLO, f"<think>Hm</think>Well.\n{OSLO}"], [f"Well.{BAD_CITY}"]),
        ({"tools": TOOLS, "guided_json": AGE}, ['{"age":3}', OSLO], ["No"]),
    ],
)
def test_reasoning_and_calls(agent, fields, good, bad):
    check(agent, CHAT, fields, good, bad)


@pytest.mark.parametrize(
    ("path", "choice"),
    [("/v1/messages", {"type": "tool"} | TIME), ("/v1/responses", {"type": "function"} | TIME)],
)
def test_a_named_call_in_the_other_protocols(agent, path, choice):
    tools = [{"type": "function", "name": name, "input_schema": {}} for name in ("weather", "time")]
    check(agent, path, {"tools": tools, "tool_choice": choice}, [NOW], [OSLO, "No"])


def test_the_other_limits_on_tokens_reach_the_worker(scripted):
    fields = {"priority": -3, "typical_p": 0.5}
    post(
        scripted,
        prompt="Hi",
        bad_words=["no"],
        banned_tokens=[{"token_ids": [4], "end": 2}],
        allowed_token_ids=[7, 7],
        logits_processors=["f", {"qualname": "g", "kwargs": {"a": 1}}],
        **fields,
    )
    params = scripted.worker.requests[0].params
    assert {name: getattr(params, name) for name in fields} == fields
    words = {Ban(tuple(scripted.encode(word))) for word in ("no", " no")}
    assert set(params.bans) == {*words, Ban((4,), 0, 2)}
    assert params.allowed_token_ids == (7,)
    assert params.processors == (Processor("f"), Processor("g", '{"a":1}'))


CHAIN = "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(12_000)) + 'a12000: "x"'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        pytest.param(CHAIN, "too deep", id="crash"),
        pytest.param("\n" * 120_000 + "x", "more than 5 s", id="time", marks=pytest.mark.slow),
    ],
)
def test_a_grammar_that_ends_its_compiler_is_refused(source, cause):
    async def run():
        with pytest.raises(ApiError, match=cause) as refusal:
            await compiler.compile("guided_grammar", [Part("answer", "grammar", source)])
        assert refusal.value.status == 400
        good = [Part("answer", "regex", "a")]
        assert await compiler.compile("", good) is await compiler.compile("", good)
        assert await compiler.compile("", good, "salt") is not await compiler.compile("", good)

    compiler = GrammarCompiler()
    asyncio.run(run())
    compiler.close()
