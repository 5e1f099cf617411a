"""Stored responses through the openai client, with a real Redis."""

import openai
import pytest
import redis
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from tests.services.gateway.support import (
    ADMIN_KEY,
    AGENT_TURN,
    API_KEY,
    WEATHER,
    prompt_after_turn,
    scripted_cluster,
)
from tests.support.cluster import wait_for

TOOLS = [{"type": "function", **WEATHER}]


@pytest.fixture
def responses(agent):
    return agent.openai.responses


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_from_its_previous_response(agent, responses, stream):
    agent.say(AGENT_TURN)
    first = responses.create(
        model="", input="Hello", instructions="Old", tools=TOOLS, stream=stream
    )
    first = list(first)[-1].response if stream else first
    assert first.store
    assert responses.retrieve(first.id) == first

    ids = [call.call_id for call in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": each, "output": "Rain"} for each in ids]
    agent.say("Wet.")
    shared = {"model": "", "instructions": "Be brief", "tools": TOOLS}
    second = responses.create(input=results, previous_response_id=first.id, **shared)
    assert agent.last_prompt == prompt_after_turn(*ids)
    assert second.previous_response_id == first.id

    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    responses.create(input=[{"role": "user", "content": "Hello"}, *references, *results], **shared)
    assert agent.last_prompt == prompt_after_turn(*ids)

    responses.delete(first.id)  # the second holds all that it needs
    responses.create(input="Why?", previous_response_id=second.id, **shared)
    assert agent.last_prompt == prompt_after_turn(*ids) + "Wet.\n[user] Why?\n[assistant] "

    items = list(responses.input_items.list(second.id, limit=3, order="asc"))
    TypeAdapter(list[ResponseItem]).validate_python([item.to_dict() for item in items])
    assert [item.id for item in items[1:5]] == [item.id for item in first.output]
    assert (items[0].content[0].text, items[-1].output, len(items)) == ("Hello", "Rain", 7)
    assert list(responses.input_items.list(second.id)) == items[::-1]


def test_what_is_deleted_or_was_never_stored_is_not_found(responses):
    deleted = responses.create(model="", input="Hello")
    responses.delete(deleted.id)
    unstored = responses.create(model="", input="Hello", store=False)
    assert not unstored.store
    for name in (deleted.id, unstored.id, "a:b *"):
        for call in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                call(name)
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(model="", input="Hello", previous_response_id=name)
        assert caught.value.code == "previous_response_not_found"


def test_a_bad_page_is_refused(responses):
    name = responses.create(model="", input="Hello").id
    for fields in ({"limit": 0}, {"order": "up"}, {"after": "nothing"}):
        with pytest.raises(openai.BadRequestError) as caught:
            responses.input_items.list(name, **fields)
        assert caught.value.param in fields


def test_neither_redis_nor_the_log_shows_the_text_or_the_id(agent, responses):
    agent.say("A reply")
    name = responses.create(model="", input="A question").id
    responses.retrieve(name)
    with redis.Redis.from_url(agent.redis_url) as client:
        keys = client.keys("*objects:1:responses:*")
        assert all(0 < client.ttl(key) <= 24 * 3600 for key in keys)
        held = b"".join(key + client.dump(key) for key in keys)
    assert held
    for secret in (name[-32:], "A question", "A reply"):
        assert secret.encode() not in held
        assert secret not in agent.gateway.log()


@pytest.mark.slow
def test_keys_restarts_and_a_lost_redis(tiny_model, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text(f"{API_KEY} cache=shared\nother cache=shared\n")
    with scripted_cluster(tiny_model, "--api-key-file", keys, "--admin-key", ADMIN_KEY) as cluster:
        own, other = (cluster.openai.with_options(api_key=k).responses for k in (API_KEY, "other"))
        stored = own.create(model="", input="Hello")
        for call in (other.retrieve, other.delete):
            with pytest.raises(openai.NotFoundError):
                call(stored.id)

        cluster.restart_gateway()
        assert own.retrieve(stored.id) == stored
        wait_for(lambda: cluster.http.get("/ready").is_success)

        cluster.redis.kill()
        cluster.say("Still here")
        answer = own.create(model="", input="Hello")
        assert (answer.output_text, answer.store) == ("Still here", False)
        with pytest.raises(openai.InternalServerError, match="Redis"):
            own.create(model="", input="Hello", previous_response_id=stored.id)


@pytest.mark.slow
def test_a_gateway_can_store_nothing(tiny_model):
    with scripted_cluster(tiny_model, "--response-store-mb", 0) as cluster:
        assert not cluster.openai.responses.create(model="", input="Hello", store=True).store
        with redis.Redis.from_url(cluster.redis_url) as client:
            assert not client.keys("*objects*")
