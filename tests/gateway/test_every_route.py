"""What must hold in each protocol alike."""

import pytest

from baton.services.gateway.replies import HELD_CHARACTERS
from tests.gateway.support import CHAT, COMPLETIONS, HELLO, events, post, refusal

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BODIES = {
    COMPLETIONS: {"prompt": "Hi"},
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO, "max_tokens": 500},
}
TOOL = {"type": "function", "name": "f", "input_schema": {}, "function": {"name": "f"}}
HEAD, LONG = '<tool_call>{"name": "f", "arguments": ', '{"a": "' + "x" * HELD_CHARACTERS


@pytest.mark.parametrize("arguments", [LONG, LONG + '", oops}'], ids=["cut short", "invalid"])
def test_a_long_call_that_does_not_parse_is_the_same_streamed_and_whole(agent, arguments):
    def ask(path):
        body = BODIES[path] | {"tools": [TOOL]}
        return post(agent, path, **body), events(agent, path, **body)

    agent.say(HEAD + arguments)
    whole, stream = ask(MESSAGES)
    assert whole["content"] == [{"type": "text", "text": HEAD + arguments}]
    assert [e["content_block"]["type"] for e in stream if "content_block" in e] == ["text"]
    assert "".join(e.get("delta", {}).get("text", "") for e in stream) == HEAD + arguments

    whole, (*stream, _) = ask(CHAT)
    (choice,), pieces = whole["choices"], [chunk["choices"][0] for chunk in stream]
    calls = [call for piece in pieces for call in piece["delta"].get("tool_calls", [])]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == arguments
    assert "".join(call["function"]["arguments"] for call in calls) == arguments
    assert choice["finish_reason"] == pieces[-1]["finish_reason"] == "stop"

    whole, stream = ask(RESPONSES)
    assert [item["arguments"] for item in whole["output"]] == [arguments]
    assert "".join(each.get("delta", "") for each in stream) == arguments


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
        *((path, "include_reasoning", False) for path in BODIES),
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
