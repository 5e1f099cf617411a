"""Conversations as agents send them. Each word like `Word7` must reach the model."""

import json
from itertools import count

_numbers = count(10)
# As pydantic and zod write schemas.
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OPTIONS = {
    "place": {"$ref": "#/$defs/Place"},
    "days": {"type": "integer", "enum": [1, 7], "default": 1, "description": "How many"},
    "unit": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "hours": {"type": "array", "items": {"type": "number"}},
    "note": {"type": ["string", "null"]},
}


def word():
    return f"Word{next(_numbers)}x"


def says(role, content=None):
    return {"role": role, "content": word() if content is None else content}


def tool(name, parameters):
    function = {"name": name, "description": word(), "parameters": parameters}
    return {"type": "function", "function": function}


def calls(*ids, content=None, arguments=None, **fields):
    """An assistant's message with a call for each id, and then their results."""
    made = [
        {"id": each, "function": {"name": "weather", "arguments": json.dumps({"city": word()})}}
        for each in ids
    ]
    if arguments is not None:
        made[0]["function"]["arguments"] = arguments
    results = [says("tool") | {"tool_call_id": each} for each in ids]
    return [{"role": "assistant", "content": content, "tool_calls": made} | fields, *results]


def chat(*messages, **fields):
    roles = [says(each) if isinstance(each, str) else each for each in messages]
    return {"messages": roles} | fields


def agent(*messages, **fields):
    return chat(*messages, **{"tools": [tool("weather", PLACE)]} | fields)


ID, OPENAI_ID, ANTHROPIC_ID = "a1b2c3d4e", "call_Zx81kQpLm3NvR7sT0uWy", "toolu_01A09q90qw90lq917835"
_empty_call, _empty_result = calls(ID, arguments="")
CONVERSATIONS = {
    "turns": chat("system", "user", "assistant", "user"),
    "text parts": chat({"role": "user", "content": [{"type": "text", "text": word()}]}),
    "two system messages": chat("system", "system", "user"),
    "a greeting first": chat("system", "assistant", "user"),
    "a role twice": chat("user", "user", "assistant", "assistant", "user"),
    "a late system message": chat("system", "user", "assistant", "system", "user"),
    "empty content": chat(says("system", ""), "user", says("assistant", ""), "user"),
    "earlier reasoning": chat("user", says("assistant") | {"reasoning": "Hm."}, "user"),
    "a continued message": chat("system", "user", "assistant", continue_final_message=True),
    "a low effort": chat("user", reasoning_effort="minimal"),
    "a high effort": chat("user", reasoning_effort="high"),
    "no effort": chat("user", reasoning_effort="none"),
    "tools": agent("user"),
    "schemas": agent(
        "system",
        "user",
        tools=[
            tool("weather", {"type": "object", "properties": OPTIONS, "$defs": {"Place": PLACE}}),
            tool("now", None),
        ],
    ),
    "a call": agent("system", "user", *calls(ID)),
    "other providers' ids": agent("user", *calls(OPENAI_ID), *calls(ANTHROPIC_ID), *calls("0")),
    "no ids": agent("user", *calls(None, None)),
    "parallel calls": agent("user", *calls(ID, OPENAI_ID, ANTHROPIC_ID)),
    "text and reasoning beside a call": agent("user", *calls(ID, content=word(), reasoning="Hm.")),
    "empty arguments and result": agent("user", _empty_call, _empty_result | {"content": ""}),
    "a call that was cut short": agent("user", *calls(ID, arguments=f'{{"city": "{word()}')),
    "the user interrupts": agent("user", *calls(ID), "user"),
    "a second task": agent("system", "user", *calls(ID), "assistant", "user", *calls(OPENAI_ID)),
    "calls, but no more tools": chat("user", *calls(ID), "assistant", "user"),
    "like Claude Code": agent(
        *("system", "user", "system", *calls(ANTHROPIC_ID, ID, content=word(), reasoning="Hm.")),
        *("system", *calls(OPENAI_ID), "user", "system"),
        reasoning_effort="high",
    ),
    "like Codex": agent(
        *("developer", "developer", "user", "user", *calls(OPENAI_ID, reasoning="Hm.")),
        *("assistant", "developer", "user"),
        reasoning_effort="medium",
    ),
}
