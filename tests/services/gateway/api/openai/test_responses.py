"""/v1/responses through the openai client."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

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
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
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
