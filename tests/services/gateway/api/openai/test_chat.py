"""Templates, tools and reasoning, through the openai client."""

import json

import pytest
from transformers import AutoTokenizer

from baton.proto.errors import SetupError
from baton.services.common.settings import GatewaySettings
from baton.services.gateway.errors import ApiError
from baton.services.gateway.prompt.template import ChatTemplate
from baton.services.gateway.request import Chat
from tests.services.gateway.support import (
    AGENT_TURN,
    CHAT,
    HELLO,
    WEATHER,
    prompt_after_turn,
    refusal,
)

TOOLS = [{"type": "function", "function": WEATHER}]
BEGUN = [*HELLO, {"role": "assistant", "content": "Once"}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, agent):
    def choices(messages=HELLO, **fields):
        chat, fields = agent.openai.chat.completions, fields | {"model": "agent"}
        if request.param == "whole":
            return chat.create(messages=messages, **fields).choices
        tools = {"tools": fields.pop("tools", None)}  # the helper would insist on strict ones
        extra = fields.pop("extra_body", {}) | tools
        with chat.stream(messages=messages, extra_body=extra, **fields) as stream:
            list(stream)
            return stream.current_completion_snapshot.choices

    return choices


def test_a_turn_of_an_agent(agent, ask):
    agent.say(AGENT_TURN)
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    for choice in ask(messages, tools=TOOLS, n=2):
        message = choice.message
        assert (message.content, choice.finish_reason) == ("I will look.", "tool_calls")
        assert message.reasoning == message.reasoning_content == "Two cities."
        calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        assert calls == [("weather", {"city": "Köln"}), ("weather", {"city": "Oslo"})]

    ids = [call.id for call in message.tool_calls]
    assert len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": each, "content": "Rain"} for each in ids]
    ask([*messages, message.model_dump(), *results], tools=TOOLS)
    assert agent.last_prompt == prompt_after_turn(*ids)


def test_long_arguments(agent, ask):
    arguments = json.dumps({"city": "x" * 300})
    agent.say(f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>')
    (choice,) = ask(tools=TOOLS)
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert choice.message.tool_calls[0].function.arguments == arguments
    (choice,) = ask(tools=TOOLS, max_tokens=300)
    assert choice.finish_reason == "length"


def test_a_broken_call_is_text(agent, ask):
    agent.say(text := '<tool_call>{"name": "weather", "arguments": {city}}</tool_call>')
    (choice,) = ask(tools=TOOLS)
    assert (choice.message.content, choice.message.tool_calls) == (text, None)
    assert choice.finish_reason == "stop"


def test_tool_choices(agent, ask):
    agent.say(AGENT_TURN)
    assert len(ask(tools=TOOLS, parallel_tool_calls=False)[0].message.tool_calls) == 1
    assert not ask(tools=TOOLS, tool_choice="none")[0].message.tool_calls
    assert "weather" not in agent.last_prompt


def test_reasoning_that_the_template_opens(agent, ask):
    agent.say("Hm.</think>Yes")
    begun = [*HELLO, {"role": "assistant", "content": "<think>Let me see. "}]
    (choice,) = ask(begun, extra_body={"continue_final_message": True})
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "Yes")
    (choice,) = ask(extra_body={"chat_template_kwargs": {"opening": "<think>\n"}})
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", "Yes")


def test_continuing_a_message(agent, ask):
    agent.say(" upon")
    (choice,) = ask(BEGUN, extra_body={"continue_final_message": True, "echo": True})
    assert agent.last_prompt == "[user] Hello\n[assistant] Once"
    assert choice.message.content == "Once upon"


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"add_generation_prompt": False}, ""),
        ({"reasoning_effort": "none"}, "[assistant] <think></think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "[assistant] <think></think>"),
    ],
)
def test_template_options(agent, fields, ending):
    agent.openai.chat.completions.create(model="agent", messages=HELLO, extra_body=fields)
    assert agent.last_prompt == "[user] Hello\n" + ending


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"not": 7}}}]},
            "tools",
        ),
        ({"tool_choice": "required", "min_tokens": 1}, "min_tokens"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"guided_regex": "a", "use_beam_search": True}, "use_beam_search"),
        ({"n": 20, "use_beam_search": True}, "use_beam_search"),
        ({"stop": "a", "use_beam_search": True}, "stop"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_refusals(agent, fields, param):
    assert refusal(agent, CHAT, **{"messages": BEGUN, "tools": TOOLS} | fields)["param"] == param


CALL = {"id": "1", "function": {"name": "f", "arguments": {}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


@pytest.fixture
def template(tiny_model):
    def make(source, **flags):
        owner = AutoTokenizer.from_pretrained(tiny_model)
        owner.chat_template = None
        return ChatTemplate(owner, GatewaySettings(chat_template=source, **flags))

    return make


@pytest.mark.parametrize(
    ("source", "chat", "advice"),
    [
        (None, {}, "--chat-template"),
        ("{{ tools }}", {"tools": [WEATHER]}, "--tool-call-parser"),
        ("{{ messages[0].content }}", {"messages": [*HELLO, CALLING]}, "their tool calls"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ messages + 1 }}", {}, "template refused"),
    ],
)
def test_a_chat_that_the_template_cannot_take(template, source, chat, advice):
    with pytest.raises(ApiError, match=advice):
        template(source).render(Chat(**{"messages": HELLO} | chat))


def test_a_second_system_message_that_the_template_refuses_joins_the_first(template):
    source = "{{ raise_exception('No') if messages[-1].role == 'system' }}"
    source += "{{ messages | join('|', 'content') }}"
    one, two = ({"role": "system", "content": text} for text in "12")
    assert template(source).render(Chat(messages=[one, *HELLO, two])).text == "1\n\n2|Hello"


def test_a_checkpoints_chat_template_json_with_named_templates(tiny_model, tmp_path):
    source = "{{ messages[0].content }}!"
    named = [{"name": "tool_use", "template": "b"}, {"name": "default", "template": source}]
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": named}))
    owner = AutoTokenizer.from_pretrained(tiny_model)
    owner.chat_template, owner.name_or_path = None, str(tmp_path)
    assert ChatTemplate(owner, GatewaySettings()).render(Chat(messages=HELLO)).text == "Hello!"


@pytest.mark.parametrize(
    ("source", "cause"),
    [("no.jinja", "cannot read"), ("{% if", "line 1"), ('{"template": "a"}', "has no template")],
)
def test_a_bad_template_stops_the_start(template, source, cause):
    with pytest.raises(SetupError, match=cause):
        template(source)


def test_parsers_follow_the_template_unless_named(template):
    mistral, llama = "{{ '[TOOL_CALLS]' }}</think>", """{{ '"parameters": ' }}"""
    assert template(llama).tool_format.name == "llama3_json"
    assert template(mistral).tool_format.name == "mistral"
    assert template(mistral, tool_call_parser="hermes").tool_format.name == "hermes"
    assert [bool(template(source).reasoning_format) for source in (mistral, llama)] == [True, False]
    assert template(llama, reasoning_parser="think").reasoning_format
    assert not template(mistral, reasoning_parser="off").reasoning_format
