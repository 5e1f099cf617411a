"""Schemas that a grammar can enforce only in part, as pydantic and zod write them."""

import datetime
import decimal
import enum
import json
import pathlib
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field, create_model

from tests.services.gateway.prompt.test_grammars import CALL, PROMPTS, accepts
from tests.services.gateway.support import CHAT, COMPLETIONS, HELLO, events, post, refusal
from tests.support.cluster import wait_for

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
TAGS = {"type": "object", "properties": {"v": {"type": "array", "uniqueItems": True}}}
GOOD, BAD = '{"v": [1, 2]}', '{"v": [1, 1]}'


class Colour(enum.StrEnum):
    red = "red"
    other = "c++"


class Leaf(BaseModel):
    kind: Literal["leaf"]


class Branch(BaseModel):
    kind: Literal["branch"]
    child: Annotated["Branch | Leaf", Field(discriminator="kind")]


def of_pydantic(kind):
    return create_model("Model", v=(kind, ...)).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"v": schema}}


def text(pattern):
    return holding({"type": "string", "pattern": pattern})


LEAF, AN_ID = {"kind": "leaf"}, str(uuid.UUID(int=7))
SHORT = Annotated[str, Field(min_length=2, max_length=3)]
# A schema, a valid value, one that its grammar rules out, and one that only the check finds.
CASES = {
    "set": (of_pydantic(set[int]), [1, 2], ["a"], [1, 1]),
    "path": (of_pydantic(pathlib.Path), "/a b", 1, None),
    "bytes": (of_pydantic(bytes), "abc", 1, None),
    "decimal": (of_pydantic(decimal.Decimal), "1.50", [], None),
    "enum keys": (of_pydantic(dict[Colour, int]), {"c++": 1, "red": 2}, {"cc": 1}, None),
    "uuid keys": (of_pydantic(dict[uuid.UUID, int]), {AN_ID: 1}, {"a": 1}, None),
    "date keys": (of_pydantic(dict[datetime.date, int]), {"2024-01-31": 1}, {"a": 1}, None),
    "short keys": (of_pydantic(dict[SHORT, int]), {"ab": 1}, {"abcd": 1}, None),
    "recursive union": (of_pydantic(Branch), {"kind": "branch", "child": LEAF}, LEAF, None),
    "overlap": (holding({"oneOf": [{"type": "integer"}, {"const": 1}]}), 2, "a", 1),
    "lookahead": (text(r"^(?=.*([(]|\d))(?!\.)[a-z.\d]+$"), "a1", "A1", "ab"),
    "word": (text(r"\bcat\b"), "a cat", "dog", "cats"),
    "backreference": (text(r"^(.)\1$"), "aa", 1, "ab"),
    "undefined": (holding({"anyOf": [{"not": {}}, {"type": "string"}]}), "a", 1, None),
    "not": (holding({"type": "integer", "not": {"const": 3}}), 2, "a", 3),
    "draft 7 tuple": (holding({"items": [{"const": 1}], "uniqueItems": True}), [1], [2], [1, 1]),
    "null title": (TAGS | {"title": None}, [1], 1, [1, 1]),
    "keyword as key": (
        holding({"properties": {"pattern": {"const": {"not": {}}}}, "uniqueItems": True}),
        {"pattern": {"not": {}}},
        {"pattern": False},
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_grammar_steers_and_the_check_does_the_rest(scripted, name):
    schema, *values = CASES[name]
    good, ruled_out, caught = (json.dumps({"v": each}) for each in values)
    scripted.say(good)
    body = {"prompt": "Hi", "max_tokens": 99, "guided_json": schema}
    assert post(scripted, **body)["choices"][0]["text"] == good
    grammar = scripted.worker.requests[-1].params.grammar
    assert accepts(scripted, grammar, good)
    assert not accepts(scripted, grammar, ruled_out)
    if values[-1] is not None:
        assert accepts(scripted, grammar, caught)
        scripted.say(caught)
        response = scripted.http.post(COMPLETIONS, json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (422, "schema_violation")


def assert_fails(cluster, path, body, stream_path=None):
    """Returns the text of the failed stream."""
    response = cluster.http.post(path, json=body)
    assert response.status_code == 422
    assert "uniqueItems" in response.text
    cluster.worker.step_seconds = 0.001
    stream = cluster.http.post(stream_path or path, json=body | {"stream": True}).text
    assert "does not pass its schema" in stream
    endings = ('"finish_reason":"', "response.completed", "message_stop", '"generated_text":"')
    assert not any(each in stream for each in endings)
    return stream


FORMAT = {"type": "json_schema", "schema": TAGS}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"guided_json": TAGS, "max_tokens": 99}),
        (CHAT, {"response_format": FORMAT}),
        (RESPONSES, {"text": {"format": FORMAT}}),
        (MESSAGES, {"output_format": FORMAT, "max_tokens": 99}),
        ("/generate", {"parameters": {"grammar": {"type": "json", "value": TAGS}}}),
    ],
)
def test_an_answer_that_breaks_its_schema_is_an_error_in_every_protocol(agent, path, fields):
    thought = "" if path in (COMPLETIONS, "/generate") else f"<think>{BAD}</think>"
    agent.say(thought + GOOD)
    post(agent, path, **PROMPTS[path] | fields)
    agent.say(thought.replace(BAD, GOOD) + BAD)
    assert_fails(agent, path, PROMPTS[path] | fields, "/" if path == "/generate" else None)


@pytest.mark.parametrize("strict", [True, False], ids=["strict", "forced"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_call_that_breaks_its_schema_never_ends(agent, path, strict):
    function = {"name": "f", "parameters": TAGS, "strict": strict}
    tool = function | {"type": "function", "function": function, "input_schema": TAGS}
    body = PROMPTS[path] | {"tools": [tool]} | ({"max_tokens": 200} if path == MESSAGES else {})
    if not strict:
        body["tool_choice"] = {"type": "any"} if path == MESSAGES else "required"
    agent.say(CALL % ("f", GOOD))
    post(agent, path, **body)
    agent.say(CALL % ("f", BAD) + "\n" + CALL % ("f", '{"v": ["later"]}'))
    stream = assert_fails(agent, path, body)
    assert not any(each in stream for each in ("later", "content_block_stop", "arguments.done"))


def test_the_openai_client_raises(agent):
    agent.say(BAD)
    body = {"model": "agent", "messages": HELLO, "response_format": FORMAT}
    with pytest.raises(openai.UnprocessableEntityError, match=r"uniqueItems"):
        agent.openai.chat.completions.create(**body)
    with pytest.raises(openai.APIError, match=r"uniqueItems"):
        list(agent.openai.chat.completions.create(**body, stream=True))


def test_an_answer_that_is_cut_short_says_so(scripted):
    scripted.say(BAD)
    *_, last, _ = events(scripted, prompt="Hi", guided_json=TAGS, max_tokens=len(BAD) - 1)
    assert last["choices"][0]["finish_reason"] == "length"


def test_a_reference_is_never_fetched(scripted, tmp_path):
    (tmp_path / "a.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in (f"http://127.0.0.1:{server.getsockname()[1]}", tmp_path.as_uri()):
            schema = {"type": "array", "contains": {"$ref": f"{target}/a.json"}}
            assert refusal(scripted, prompt="Hi", guided_json=schema)["param"] == "guided_json"
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_pattern_that_backtracks_without_end_is_no_success(scripted):
    scripted.say(json.dumps({"v": "a" * 60 + "!"}))
    body = {"prompt": "Hi", "max_tokens": 99, "guided_json": text(r"^(a+)+\1(?=b)")}
    assert scripted.http.post(COMPLETIONS, json=body, timeout=20).status_code == 422


@pytest.mark.slow
def test_a_check_that_takes_too_long_is_ended_and_stalls_nobody(scripted):
    # The library gives up on each of these after about a tenth of a second.
    schema = {"not": {"anyOf": [{"pattern": rf"^(a|aa)+\1(?=b{n})"} for n in range(1000)]}}
    scripted.say(json.dumps("a" * 60))
    with ThreadPoolExecutor(1) as pool:
        body = {"prompt": "Hi", "max_tokens": 99, "guided_json": schema}
        slow = pool.submit(scripted.http.post, COMPLETIONS, json=body)
        wait_for(lambda: scripted.worker.requests or slow.done())
        assert post(scripted, **body | {"guided_json": {"uniqueItems": True}})["choices"]
        assert not slow.done()
        assert "more than 5 s" in slow.result().json()["error"]["message"]
