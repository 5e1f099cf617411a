"""Finds the parts of a chat that a template drops, which its source would not tell."""

import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from baton.services.gateway.prompt import history
from baton.services.gateway.prompt.control_tokens import MARK
from baton.services.gateway.request import Chat, Json

TOOLS = "the tools"

_PARTS = {
    "system": "a system message",
    "developer": "a system message",
    "user": "a user's message",
    "assistant": "an assistant's message",
    "tool": "their tool results",
}
_TRACER = MARK[::-1]
_TRACERS = re.compile(rf"{_TRACER}(\d+)_")


class Trace(NamedTuple):
    text: str  # the prompt, with the tracers
    omitted: set[str]  # the kinds of part that it lacks, in the words of an error
    in_order: bool  # False if it has moved a system message that follows a reply past a user's


def trace(chat: Chat, render: Callable[[Chat], str]) -> Trace:
    """Renders `chat` with a numbered tracer in each part, to see which are lost or moved.

    Reasoning has no tracer, since templates drop it by design. Some treat the text beside a call
    as reasoning, so that has one only until the assistant has given its answer.
    """
    parts: list[
        tuple[str, int]
    ] = []  # each tracer's kind of part, and its place in the order, or 0

    def tracer(part: str, place: int = 0) -> str:
        parts.append((part, place))
        return f"{_TRACER}{len(parts) - 1}_"

    def traced_call(call: Json) -> Json:
        in_name, in_arguments = (tracer("their tool calls") for _ in range(2))
        given = call["function"]["arguments"]
        arguments = given + in_arguments if isinstance(given, str) else given | {"_": in_arguments}
        name = call["function"]["name"] + in_name
        return call | {"function": {"name": name, "arguments": arguments}}

    messages, answered, first_reply = [], False, history.first_reply(chat.messages)
    for index, message in reversed(list(enumerate(chat.messages))):
        role, calls = message["role"], message.get("tool_calls")
        if message["content"].strip() and not (calls and answered):
            is_late = role in ("system", "developer") and index > first_reply
            place = index if is_late or role == "user" else 0
            message = message | {"content": message["content"] + tracer(_PARTS[role], place)}
        if calls:
            message = message | {"tool_calls": list(map(traced_call, calls))}
        answered |= role == "assistant" and not calls
        messages.append(message)
    tools = [tool | {"name": tool["name"] + tracer(TOOLS)} for tool in chat.tools]

    text = render(structs.replace(chat, messages=messages[::-1], tools=tools))
    found = dict.fromkeys(map(int, _TRACERS.findall(text)))
    order = [place for number in found if (place := parts[number][1])]
    omitted = {part for number, (part, _) in enumerate(parts) if number not in found}
    return Trace(text, omitted, order == sorted(order))
