"""The grammars of every format: they allow its calls, and only what parses and fits the schema."""

import random
from typing import Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from baton.services.gateway.errors import ApiError
from baton.services.gateway.reply.calls.writer import write_calls
from baton.services.gateway.request import OutputConstraint
from tests.services.gateway.prompt.support import Judge
from tests.services.gateway.reply.support import (
    ARGUMENTS,
    CALLS,
    TOOL_FORMATS,
    config_for,
    parse,
    shown,
    written,
)

SYNTAXES = ["hermes", "qwen3_coder", "glm45", "minimax_m2", "gemma4", "pythonic"]
MARKERS = pytest.mark.parametrize("markers", ["tokens", "text"])
AGE = OutputConstraint("response_format", "json", {"properties": {"name": {"const": "Ann"}}})


class Node(BaseModel):
    kind: Literal["a", "b", 3]
    children: list["Node"] = Field([], max_length=2)


class Order(BaseModel):
    code: str = Field(pattern="^[A-Z]{2}$")
    count: int = Field(ge=2, le=40)
    label: str | None = Field(None, max_length=5)
    size: Literal["S", "M"] | None
    tags: dict[str, bool] = {}
    tree: Node
    pair: tuple[Node, bool] | None = None


@MARKERS
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_each_layout_is_allowed_and_held_to_the_schema(name, markers):
    config = config_for(name, "off", enforced=True)
    calls = CALLS[:1] if config.has_channels else CALLS
    for must_call in (False, True):
        judge = Judge(config, markers, must_call=must_call)
        for layout in config.tool_format.layouts:
            assert judge.accepts(write_calls(layout, calls))
            for wrong in ({"count": "many"}, {"mode": "x"}, {"lines": [None]}):
                assert not judge.accepts(write_calls(layout, [("edit", ARGUMENTS | wrong)]))
            assert not judge.accepts(write_calls(layout, [("edit", {"count": 1})]))
        text = "<|channel|>final<|message|>" * config.has_channels + "No [a] {b} <c>"
        assert judge.accepts(text) != must_call


@pytest.mark.parametrize("must_call", [False, True])
def test_dsmls_token_need_not_be_special(must_call):
    judge = Judge(config_for("deepseek_v32", enforced=True), "added", must_call=must_call)
    assert judge.accepts(written("deepseek_v32", CALLS))
    assert not judge.accepts(written("deepseek_v32", [("edit", ARGUMENTS | {"count": "many"})]))
    assert not judge.accepts(written("deepseek_v32", [("edit", {"count": 1})]))


@pytest.mark.parametrize("name", SYNTAXES)
def test_one_call_only(name):
    judge = Judge(config_for(name, enforced=True, parallel_calls=False))
    assert [judge.accepts(written(name, calls)) for calls in (CALLS[:1], CALLS)] == [True, False]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in SYNTAXES))
        for name in TOOL_FORMATS
    ],
)
def test_whatever_a_grammar_allows_parses_and_fits_the_schema(name):
    schema = Order.model_json_schema()
    config = config_for(name, "off", tools={"order": schema}, enforced=True)
    judge = Judge(config, must_call=True)
    replies = list(filter(None, (judge.sample(random.Random(seed)) for seed in range(8))))
    assert replies
    for reply in replies:
        calls = [block for block in shown([reply], config) if block[0] != "reasoning"]
        assert {name for name, _ in calls} == {"order"}, reply
        for _, arguments in calls:
            Draft202012Validator(schema).validate(arguments)


@MARKERS
@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "minimax_m2", "deepseek_v32"])
def test_a_strict_string_may_hold_its_closing_tag(name, markers):
    config = config_for(name, enforced=True)
    closer = config.tool_format.layouts[0].syntax.closer
    calls = [("edit", {"text": f"a{closer}b\n{closer}\n    c {closer}", "zip": ""})]
    assert Judge(config, markers).accepts(written(name, calls))
    assert parse(written(name, calls), config) == calls


@MARKERS
@pytest.mark.parametrize(
    ("tools", "reasoning", "thought"),
    [
        ("hermes", "think", "<think>\nNot {JSON}.\n</think>\n\n"),
        ("llama3_json", "think", "<think>Not {JSON}.</think>"),
        ("glm45", "glm45", "\n<think>Not {JSON}.</think>\n"),
        ("mistral", "mistral", "[THINK]Not {JSON}.[/THINK]"),
        ("gemma4", "gemma4", "<|channel>thought\nNot {JSON}.\n<channel|>"),
        ("granite", "granite", "Here is my thought process:\nNot {JSON}.\nHere is my response:\n"),
        (
            "openai",
            "openai_gptoss",
            "<|channel|>analysis<|message|>Not {JSON}.<|end|><|start|>assistant",
        ),
    ],
)
def test_a_schema_applies_after_the_thinking(tools, reasoning, thought, markers):
    config = config_for(tools, reasoning, enforced=True)
    judge = Judge(config, markers, AGE)
    header = "<|channel|>final<|message|>" * config.has_channels
    answer = '{"name": "Ann"}'
    assert judge.accepts(header + answer)
    assert judge.accepts(thought + header + answer)
    assert judge.accepts(thought + written(tools, CALLS[:1]))
    assert not judge.accepts(thought + header + '{"name": "Bob"}')
    assert not judge.accepts(thought)
    assert parse(thought + header + answer, config) == [
        ("reasoning", "Not {JSON}."),
        ("text", answer),
    ]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_a_schema_that_a_syntax_cannot_follow_is_left_to_the_check(name):
    schema = {"properties": {"a": {"type": "integer"}}, "minProperties": 1}
    config = config_for(name, tools={"f": schema}, enforced=True)
    assert Judge(config).accepts(written(name, [("f", {"a": 1})]))


def test_a_small_schema_that_expands_hugely_is_refused():
    schema = {
        "properties": {f"p{number}": {"$ref": "#/$defs/many"} for number in range(5000)},
        "$defs": {"many": {"enum": list(map(str, range(10_000)))}},
    }
    with pytest.raises(ApiError, match="bytes at most"):
        Judge(config_for("qwen3_coder", tools={"f": schema}, enforced=True))
