"""/v1/messages through the anthropic client."""

import anthropic
import pytest

from tests.services.gateway.support import AGENT_TURN, API_KEY, CITY, HELLO, prompt_after_turn

TOOLS = [{"name": "weather", "description": "Today's", "input_schema": CITY}]


@pytest.fixture
def client(agent):
    with anthropic.Anthropic(base_url=agent.url, api_key=API_KEY, max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def message(messages=HELLO, **fields):
        fields = {"model": "agent", "max_tokens": 500, "messages": messages} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return message


def test_a_turn_of_an_agent(agent, client, ask):
    agent.say(AGENT_TURN)
    shared = {"system": [{"type": "text", "text": "Be brief"}], "tools": TOOLS}
    message = ask(**shared)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "I will look.")
    assert [call.input for call in calls] == [{"city": "Köln"}, {"city": "Oslo"}]
    assert (calls[0].name, message.stop_reason) == ("weather", "tool_use")
    assert message.usage.output_tokens == len(agent.worker.script)
    counted = client.messages.count_tokens(model="agent", messages=HELLO, **shared).input_tokens
    assert counted == message.usage.input_tokens == len(agent.worker.requests[-1].prompt)

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    ask(HELLO + turns, **shared)
    assert agent.last_prompt == prompt_after_turn(calls[0].id, calls[1].id)


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "a, b. c", "end_turn", None),
        ({"max_tokens": 2}, "a,", "max_tokens", None),
        ({"stop_sequences": ["!", ". "]}, "a, b", "stop_sequence", ". "),
    ],
)
def test_stop_reasons(agent, ask, fields, text, reason, sequence):
    agent.say("a, b. c")
    message = ask(**fields)
    assert [block.text for block in message.content] == [text]
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_options_reach_the_template_and_the_worker(agent, ask):
    ask([*HELLO, {"role": "assistant", "content": "Once"}], extra_body={"top_k": 3})
    assert agent.last_prompt.endswith("[assistant] Once")
    assert agent.worker.requests[-1].params.top_k == 3
    ask(thinking={"type": "disabled"})
    assert agent.last_prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 7}}}}, "format"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
    ],
)
def test_refusals(ask, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        ask(**fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_a_wrong_key(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="x").messages.count_tokens(model="agent", messages=HELLO)


def test_a_failure_in_mid_stream(agent, client):
    agent.say("a", end=False)
    stream = client.messages.create(model="agent", max_tokens=9, messages=HELLO, stream=True)
    agent.worker.refusal = "lost"
    with pytest.raises(anthropic.APIStatusError, match="workers failed"):
        list(stream)
