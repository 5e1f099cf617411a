"""What must hold in each protocol alike."""

import json

import anthropic
import pytest

from tests.services.gateway.support import API_KEY, CHAT, COMPLETIONS, HELLO, events, post, refusal

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODIES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO, "max_tokens": 500},
}
TOOL = {"type": "function", "name": "f", "input_schema": {}, "function": {"name": "f"}}
HEAD, LONG = '<tool_call>{"name": "f", "arguments": ', '{"a": "' + "x" * 300


def ask(agent, path, **fields):
    """The text and each call's arguments: of a whole answer, and as the pieces of a stream."""
    body = BODIES[path] | {"tools": [TOOL]} | fields
    whole, stream = post(agent, path, **body), events(agent, path, **body)
    if path == CHAT:
        message = whole["choices"][0]["message"]
        calls = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
        deltas = [chunk["choices"][0]["delta"] for chunk in stream[:-1]]
        pieces = [call["function"]["arguments"] for d in deltas for call in d.get("tool_calls", [])]
        return message["content"] or "", calls, [d.get("content") or "" for d in deltas], pieces
    if path == RESPONSES:
        text = "".join(part["text"] for item in whole["output"] for part in item.get("content", []))
        calls = [item["arguments"] for item in whole["output"] if "arguments" in item]
        kinds = ("response.output_text.delta", "response.function_call_arguments.delta")
        return text, calls, *([e["delta"] for e in stream if e["type"] == kind] for kind in kinds)
    text = "".join(block.get("text", "") for block in whole["content"])
    calls = [json.dumps(block["input"]) for block in whole["content"] if "input" in block]
    deltas = [each["delta"] for each in stream if "delta" in each]
    return text, calls, *([d[key] for d in deltas if key in d] for key in ("text", "partial_json"))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_arguments_arrive_before_the_model_has_ended_them(agent, path):
    agent.say(HEAD + '{"a": "@', end=False)
    body = BODIES[path] | {"tools": [TOOL], "stream": True}
    body["tool_choice"] = {"type": "any"} if path == MESSAGES else "required"
    with agent.http.stream("POST", path, json=body, timeout=30) as response:
        line = next(line for line in response.iter_lines() if "@" in line)
    assert "arguments" in line or "partial_json" in line


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    "arguments",
    [LONG, LONG + '", oops}}', "{'a': 1}}"],
    ids=["cut short", "invalid", "invalid at once"],
)
def test_a_call_that_does_not_parse_comes_back_as_text(agent, path, arguments):
    agent.say(HEAD + arguments)
    agent.worker.burst = 16
    text, calls, texts, pieces = ask(agent, path)
    assert text == "".join(texts) == HEAD + arguments
    assert calls == pieces == []


@pytest.mark.parametrize(
    ("choice", "limit", "kinds", "reason"),
    [("auto", 500, ["text"], "end_turn"), ("any", 50, ["tool_use"], "max_tokens")],
)
def test_anthropics_client_reads_a_call_that_fails(agent, choice, limit, kinds, reason):
    agent.say(HEAD + '{"a": 1, "b": "' + "x" * 30 + '", "c": one}}')
    tools = {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": choice}}
    body = {"model": "agent", "messages": HELLO, "max_tokens": limit} | tools
    with anthropic.Anthropic(base_url=agent.url, api_key=API_KEY, max_retries=0) as client:
        whole = client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            streamed = stream.get_final_message()
    assert [block.type for block in streamed.content] == kinds
    assert whole.stop_reason == streamed.stop_reason == reason
    (block,) = whole.content
    if choice == "any":
        assert block.input == streamed.content[0].input == {"a": 1}
    else:
        assert block.text == streamed.content[0].text


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (MESSAGES, "guided_regex", "a+"),
        (MESSAGES, "n", 3),
        (MESSAGES, "seed", 0),
        (MESSAGES, "stop", ["a"]),
        (RESPONSES, "max_tokens", 3),
        (RESPONSES, "logprobs", True),
        (CHAT, "stop_sequences", ["a"]),
        *((path, "include_reasoning", False) for path in (COMPLETIONS, MESSAGES)),
        *((path, "vllm_xargs", {"a": 1}) for path in BODIES),
    ],
)
def test_a_field_that_a_route_does_not_read_is_refused(agent, path, field, value):
    message = refusal(agent, path, **BODIES[path], **{field: value})["message"]
    assert f"`{field}`" in message
    assert "not supported" in message


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_ask_for_nothing_are_accepted(agent, path):
    idle = {"n": 1, "stop_token_ids": [], "include_reasoning": True, "echo": False, "user": "ann"}
    assert post(agent, path, **BODIES[path], **idle)["usage"]


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_variables_reach_the_template(agent, path):
    post(agent, path, **BODIES[path], chat_template_kwargs={"opening": "Well,"})
    assert "[assistant] Well," in agent.last_prompt


@pytest.mark.parametrize("limit", [{"max_completion_tokens": 2}, {"max_tokens": 2.0}])
def test_other_ways_to_limit_a_completion(agent, limit):
    post(agent, prompt="Hi", **limit)
    assert agent.worker.requests[-1].params.max_tokens == 2


CALLED = {"id": None, "function": {"name": "f", "arguments": None}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [*HELLO, {"role": "assistant", "tool_calls": [CALLED]}]}),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": None}}),
        (RESPONSES, {"input": [{"type": None, "role": "user", "content": "Hi"}]}),
        (COMPLETIONS, {"banned_tokens": [{"token_ids": [1], "start": None}]}),
    ],
)
def test_a_nested_null_counts_as_absent(agent, path, fields):
    assert post(agent, path, **BODIES[path] | fields)["usage"]


def test_a_null_in_a_schema_stays(agent):
    function = {"name": "f", "parameters": {"properties": {"a": {"const": None}}}}
    post(agent, CHAT, messages=HELLO, tools=[{"type": None, "function": function}])
    assert '{"const": null}' in agent.last_prompt
