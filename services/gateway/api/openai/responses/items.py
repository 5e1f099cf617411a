"""The input items of /v1/responses, and how they become a template's messages."""

from typing import Annotated, Literal

from msgspec import Struct

from baton.services.gateway.api.messages import (
    TOOLS_LIMIT,
    ContentPart,
    TextPart,
    joined,
    text_of,
    text_of_result,
    tool_call,
    tool_definitions,
    tool_result,
)
from baton.services.gateway.api.openai.responses.tools import (
    INPUT,
    TOOL_SEARCH,
    Tool,
    Toolbox,
    function_name,
)
from baton.services.gateway.errors import bad_field
from baton.services.gateway.request import Json


class Item(Struct, omit_defaults=True):
    """An item of any type. Stored responses hold these, so the names and defaults must stay."""

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "item_reference",
    ] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[ContentPart] | None = None
    summary: list[TextPart] = []
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: str | list[ContentPart] = ""
    is_error: bool | None = None
    tools: Annotated[list[Tool], TOOLS_LIMIT] = []


def item_messages(earlier: list[Item], items: list[Item], toolbox: Toolbox) -> list[Json]:
    """Converts a conversation, and loads the tools that it brings. `items` are the request's own.

    Consecutive assistant items become one message.
    """
    messages: list[Json] = []
    for number, item in enumerate([*earlier, *items], -len(earlier)):
        path = f"input[{number}]"
        if item.type == "item_reference":
            raise bad_field(f"{path}.type", "'item_reference' needs stored responses")
        if item.type.endswith("_output"):
            result = _result(path, item, toolbox)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type == "additional_tools":
            if functions := toolbox.load(item.tools):
                messages.append({"role": "developer", "content": tool_definitions(functions)})
        elif item.type == "message" and item.role != "assistant":
            content = text_of(f"{path}.content", item.content)
            messages.append({"role": item.role, "content": content})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            _add_to_turn(path, item, messages[-1])
    # Joined at the end, since appending each item to a string would take quadratic time.
    for turn in messages:
        if turn["role"] == "assistant":
            turn |= {
                key: joined(turn[key]) for key in ("content", "reasoning_content") if key in turn
            }
    return messages


def _result(path: str, item: Item, toolbox: Toolbox) -> str:
    if item.type != "tool_search_output":
        return tool_result(text_of_result(f"{path}.output", item.output), is_error=item.is_error)
    functions = toolbox.load(item.tools)
    return tool_definitions(functions) if functions else "No more tools were found."


def _add_to_turn(path: str, item: Item, turn: Json) -> None:
    text = text_of(f"{path}.content", item.content)
    if item.type == "message":
        turn["content"].append(text)
    elif item.type == "reasoning":
        thought = text or text_of(f"{path}.summary", item.summary)
        turn.setdefault("reasoning_content", []).append(thought)
    else:
        name = TOOL_SEARCH if item.type == "tool_search_call" else item.name
        arguments = {INPUT: item.input} if item.type == "custom_tool_call" else item.arguments
        call = tool_call(item.call_id, function_name(item.namespace, name), arguments)
        turn.setdefault("tool_calls", []).append(call)
