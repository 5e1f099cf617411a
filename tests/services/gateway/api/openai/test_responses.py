"""/v1/responses through the openai client."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from baton.services.gateway.api.openai.responses.tools import InputReader
from tests.services.gateway.support import (
    AGENT_TURN,
    HELLO,
    WEATHER,
    events,
    post,
    prompt_after_turn,
    refusal,
)

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, agent):
    def response(**fields):
        if request.param == "whole":
            return agent.openai.responses.create(model="agent", **fields)
        with agent.openai.responses.stream(model="agent", **fields) as stream:
            return list(stream)[-1].response

    return response


def test_a_turn_of_an_agent(agent, ask):
    agent.say(AGENT_TURN)
    response = ask(input="Hello", instructions="Be brief", tools=TOOLS)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "I will look.")
    assert [call.arguments for call in calls] == ['{"city": "Köln"}', '{"city": "Oslo"}']
    assert (calls[0].name, response.status) == ("weather", "completed")
    thought = agent.encode("<think>\nTwo cities.\n</think>")
    assert response.usage.output_tokens_details.reasoning_tokens == len(thought)

    ids = [call.call_id for call in calls]
    results = [{"type": "function_call_output", "call_id": each, "output": "Rain"} for each in ids]
    ask(input=[*HELLO, *response.output, *results], instructions="Be brief", tools=TOOLS)
    assert agent.last_prompt == prompt_after_turn(*ids)


def test_reasoning_can_be_limited_and_left_out(agent, ask):
    agent.say("<think>Hm.</think>Hi")
    response = ask(input="Hi", extra_body={"include_reasoning": False, "thinking_token_budget": 9})
    assert [item.type for item in response.output] == ["message"]
    assert agent.worker.requests[-1].params.thinking_budget


def test_an_answer_that_is_cut_short(agent, ask):
    agent.say("abc")
    response = ask(input="Hello", max_output_tokens=2)
    assert (response.output_text, response.output[0].status) == ("ab", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_events_have_the_clients_types_and_add_up(agent):
    agent.say(AGENT_TURN)
    Response.model_validate(post(agent, PATH, input="Hello", tools=TOOLS))
    sent = events(agent, PATH, input="Hello", tools=TOOLS)
    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    done = [event.item for event in typed if event.type == "response.output_item.done"]
    assert done == typed[-1].response.output
    for item in done:
        pieces = [e.delta for e in typed if e.type.endswith(".delta") and e.item_id == item.id]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(pieces) == whole


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": ""}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"input": []}, "input"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [*TOOLS, {"type": "custom", "name": "weather"}]}, "tools"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
    ],
)
def test_refusals(agent, fields, param):
    assert refusal(agent, PATH, **{"input": "Hello"} | fields)["param"] == param


def test_a_failure_in_mid_stream(agent):
    agent.say("a", end=False)
    stream = agent.openai.responses.create(model="agent", input="Hello", stream=True)
    agent.worker.refusal = "lost"
    with pytest.raises(openai.APIError, match="workers failed"):
        list(stream)


PATCH = '*** Add File: é.txt\n+"a"\\b 🦊'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Add" /(?s:.*)/'}
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
    {"type": "namespace", "name": "sky", "description": "The sky.", "tools": TOOLS},
    {"type": "web_search", "external_web_access": False},
]


def call_text(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_custom_tools_and_namespaces(agent, ask):
    agent.say(call_text("apply_patch", input=PATCH) + call_text("sky__weather", city="Oslo"))
    developers = [{"role": "developer", "content": text} for text in ("One", "Two")]
    fields = {
        "tools": CODEX_TOOLS,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
    }
    patch, weather = ask(input=[*developers, *HELLO], **fields).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (weather.namespace, weather.name) == ("sky", "weather")
    first = agent.last_prompt
    assert json.dumps(GRAMMAR["definition"])[1:-1] in first
    assert "The sky." in first
    assert "web_search" not in first

    image = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"},
        {"type": "function_call_output", "call_id": weather.call_id, "output": image},
    ]
    ask(input=[*developers, *HELLO, patch, weather, *results], **fields)
    added = agent.last_prompt.removeprefix(first)
    assert json.dumps({"input": PATCH}, ensure_ascii=False) in added
    assert '"name": "sky__weather"' in added
    assert "Patched" in added
    assert "image is left out" in added


@pytest.mark.parametrize("key", ["input", "patch"])
def test_a_custom_tools_input_streams(agent, key):
    agent.say(call_text("apply_patch", **{key: PATCH}))
    choice = {"type": "custom", "name": "apply_patch"} if key == "input" else "auto"
    sent = events(agent, PATH, input="Hello", tools=CODEX_TOOLS, tool_choice=choice)
    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(sent)
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    pieces = [e.delta for e in typed if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(pieces) == typed[-1].response.output[0].input == PATCH


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text(), st.booleans(), st.integers(1, 9))
def test_an_input_is_read_however_it_is_cut(text, in_ascii, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=in_ascii), InputReader()
    pieces = [arguments[start : start + size] for start in range(0, len(arguments), size)]
    assert "".join(map(reader.read, pieces)) == text


def test_tools_that_a_search_finds_leave_the_prefix_as_it_was(agent, ask):
    found = [TOOLS[0] | {"defer_loading": True}]
    tools = [{"type": "tool_search", "execution": "client", "description": "Finds."}, *found]
    agent.say(call_text("tool_search", query="rain"))
    (search,) = ask(input=HELLO, tools=tools).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "rain"})
    first = agent.last_prompt
    assert "weather" not in first

    agent.say(call_text("weather", city="Oslo"))
    result = {"type": "tool_search_output", "call_id": search.call_id, "tools": found}
    (call,) = ask(input=[*HELLO, search, result], tools=tools).output
    assert call.name == "weather"
    assert agent.last_prompt.startswith(first)
    assert json.dumps(WEATHER) in agent.last_prompt
