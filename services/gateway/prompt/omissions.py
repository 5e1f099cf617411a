"""Finds the parts of a chat that a template drops, and rewrites the chat so that it keeps them."""

import json
import re
from collections.abc import Callable
from typing import Literal

from msgspec import structs

from baton.services.gateway.prompt.control_tokens import MARK
from baton.services.gateway.request import Chat, Json

Part = Literal["the system message", "the tools", "their tool calls", "their tool results"]

_SYSTEM_ROLES = ("system", "developer")
_CHECKED_ROLES: dict[str, Part] = {
    "system": "the system message",
    "developer": "the system message",
    "tool": "their tool results",
}
_TRACER = MARK[::-1]
_TRACERS = re.compile(rf"{_TRACER}(\d+)_")


def omitted_parts(chat: Chat, render: Callable[[Chat], str]) -> set[Part]:
    """Renders `chat` with a numbered tracer in each part, and returns those whose tracer is lost.

    A template's source does not tell: it may name `tools` and write them only in some chats.
    """
    parts: list[Part] = []

    def tracer(part: Part) -> str:
        parts.append(part)
        return f"{_TRACER}{len(parts) - 1}_"

    def traced_call(call: Json) -> Json:
        name = call["function"]["name"] + tracer("their tool calls")
        return call | {"function": call["function"] | {"name": name}}

    def traced_message(message: Json) -> Json:
        if message["content"] and (part := _CHECKED_ROLES.get(message["role"])):
            return message | {"content": message["content"] + tracer(part)}
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(traced_call, message["tool_calls"]))}
        return message

    messages = list(map(traced_message, chat.messages))
    tools = [tool | {"name": tool["name"] + tracer("the tools")} for tool in chat.tools]
    if not parts:
        return set()
    text = render(structs.replace(chat, messages=messages, tools=tools))
    found = set(map(int, _TRACERS.findall(text)))
    return {part for number, part in enumerate(parts) if number not in found}


def has_later_system_message(chat: Chat) -> bool:
    return any(message["role"] in _SYSTEM_ROLES for message in chat.messages[1:])


def with_one_system_message(chat: Chat) -> Chat:
    """`chat` with all its system messages joined into one, which comes first."""
    system = [message for message in chat.messages if message["role"] in _SYSTEM_ROLES]
    others = [message for message in chat.messages if message["role"] not in _SYSTEM_ROLES]
    content = "\n\n".join(message["content"] for message in system if message["content"])
    return structs.replace(chat, messages=[system[0] | {"content": content}, *others])


def with_tools_as_text(chat: Chat) -> Chat:
    """`chat` with its tools described in the last user message, which every template renders."""
    tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in chat.tools)
    text, messages = f"Tools that you can call:\n{tools}", list(chat.messages)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if users:
        last = messages[users[-1]]
        messages[users[-1]] = last | {"content": f"{text}\n\n{last['content']}"}
    else:
        messages.append({"role": "user", "content": text})
    return structs.replace(chat, messages=messages, tools=[])
