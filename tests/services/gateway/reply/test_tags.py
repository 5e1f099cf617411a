"""Arguments between tags: their types, and where their text ends."""

import pytest

from tests.services.gateway.reply.support import config_for, parse, written

TAGGED = pytest.mark.parametrize(
    "name", ["qwen3_coder", "glm45", "minimax_m2", "seed_oss", "deepseek_v32", "deepseek_v41"]
)
OPTIONAL = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(
            ({"type": "string"}, text, text)
            for text in ("12", "true", "null", '"a"', "[1]", "", "\n a\n")
        ),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "1e3", 1000.0),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["</parameter>\\n</function>"]', ["</parameter>\n</function>"]),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/id"}, "7", "7"),
        ({"type": ["integer", "string"]}, "7", 7),
        ({"type": ["integer", "string"]}, "7.5", "7.5"),
        ({"type": "string", "nullable": True}, "null", None),
        (OPTIONAL, "None", None),
        (OPTIONAL, "12", "12"),
        (OPTIONAL, "[" + "x" * 99, "[" + "x" * 99),
        *(
            (each, "[1]", [1])
            for each in ({}, True, {"$ref": "#/nowhere"}, {"type": {}, "anyOf": 3})
        ),
        ({}, "007", "007"),
        ({}, "12e4567", "12e4567"),
        ({}, "[a](" + "x" * 99 + ")", "[a](" + "x" * 99 + ")"),
    ],
)
def test_the_schema_gives_the_type(schema, text, value):
    tool = {"properties": {"a": schema}, "$defs": {"id": {"type": "string"}}}
    reply = written("qwen3_coder", [("f", {"a": text})])
    ((name, arguments),) = parse(reply, config_for("qwen3_coder", tools={"f": tool}))
    assert (name, arguments, type(arguments["a"])) == ("f", {"a": value}, type(value))


@pytest.mark.parametrize(
    ("schema", "given", "value"),
    [
        *(({}, each, each) for each in ("7", 7, "[1]", [1])),
        *((OPTIONAL, each, each) for each in ("null", None)),
        ({"type": "integer"}, "7", 7),
        ({"type": "string"}, 7, "7"),
    ],
)
def test_dsml_says_what_is_a_string_where_the_schema_leaves_that_open(schema, given, value):
    config = config_for("deepseek_v32", tools={"f": {"properties": {"a": schema}}})
    assert parse(written("deepseek_v32", [("f", {"a": given})]), config) == [("f", {"a": value})]


@TAGGED
@pytest.mark.parametrize("is_last", [False, True])
def test_a_string_may_show_whole_calls(name, is_last):
    example = written(name, [("edit", {"path": "a", "text": "b"})])
    arguments = {"text": f"Call it so:\n{example}\nor so:\n{example}\nand wait."}
    calls = [("edit", arguments if is_last else arguments | {"zip": "1"}), ("now", {})]
    assert parse(written(name, calls), config_for(name)) == calls


@TAGGED
def test_a_string_may_hold_all_the_tags_that_close_a_call(name):
    ending = written(name, [("edit", {"text": "@"})]).partition("@")[2]
    calls = [("edit", {"text": f"a{ending}b"})]
    assert parse(written(name, calls) + "\nDone", config_for(name)) == [*calls, ("text", "Done")]


def test_tags_that_qwen_forgets():
    text = "<function=edit>\n<parameter=text>\na\n<parameter=count>\n2\n</parameter>\n</function>"
    assert parse(text, config_for("qwen3_coder")) == [("edit", {"text": "a", "count": 2})]
