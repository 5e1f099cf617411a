"""Rewrites for templates that cannot show tools or earlier calls, which then become text."""

import json

from msgspec import structs

from baton.services.gateway.prompt.history import Messages, arguments_as_objects, one_opening_system
from baton.services.gateway.reply.calls.writer import write_calls
from baton.services.gateway.reply.formats.base import ToolFormat
from baton.services.gateway.request import Chat, Json

# The end of the tool section that DeepSeek V3.1 was trained on, which its model card prescribes.
_DEEPSEEK_V31 = """\
IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments\
<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces"""  # noqa: RUF001


def defaults_as_text(chat: Chat) -> Chat:
    """Turns a choice's default into JSON text if it is no string, as gpt-oss's template needs."""

    def spelt(schema: object) -> object:
        if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
            return schema
        is_choice = "enum" in schema or "oneOf" in schema
        return schema | {"default": json.dumps(schema["default"])} if is_choice else schema

    tools = []
    for tool in chat.tools:
        if isinstance(given := tool["parameters"].get("properties"), dict):
            properties = {name: spelt(schema) for name, schema in given.items()}
            tool = tool | {"parameters": tool["parameters"] | {"properties": properties}}
        tools.append(tool)
    return structs.replace(chat, tools=tools)


def tools_in_system_field(chat: Chat) -> Chat:
    """Puts the tools as JSON text into a field of the system message, as Phi-4-mini wants them."""
    system, rest = _split_system(chat.messages)
    system = system | {"tools": json.dumps(chat.tools, ensure_ascii=False)}
    return structs.replace(chat, messages=[system, *rest], tools=[])


def tools_as_text(chat: Chat, tool_format: ToolFormat) -> Chat:
    """Describes the tools, and how to call them, at the end of the system message."""
    system, rest = _split_system(chat.messages)
    instructions = _DEEPSEEK_V31
    if tool_format.name != "deepseek_v31":
        example = write_calls(tool_format.layouts[0], [("tool_name", {"parameter_name": "value"})])
        instructions = f"To call a tool, write the call in exactly this form:\n{example}"
    sections = [
        system["content"],
        "## Tools\nYou have access to the following tools:",
        *(
            f"### {tool['name']}\nDescription: {tool['description']}\n\n"
            f"Parameters: {json.dumps(tool['parameters'], ensure_ascii=False)}"
            for tool in chat.tools
        ),
        instructions,
    ]
    system = system | {"content": "\n\n".join(filter(None, sections))}
    return structs.replace(chat, messages=[system, *rest], tools=[])


def calls_as_text(chat: Chat, tool_format: ToolFormat) -> Chat:
    """Puts earlier calls into their message's content, as the model would have written them."""

    def written(message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        rest = dict(message)
        functions = [call["function"] for call in rest.pop("tool_calls")]
        calls = write_calls(
            tool_format.layouts[0], [(each["name"], each["arguments"]) for each in functions]
        )
        return rest | {"content": "\n".join(filter(None, [rest["content"], calls]))}

    return structs.replace(chat, messages=list(map(written, arguments_as_objects(chat.messages))))


def _split_system(messages: Messages) -> tuple[Json, Messages]:
    """The opening system message, which is new and empty if there is none, and the others."""
    messages = one_opening_system(messages)  # the tools follow all the instructions
    if messages[0]["role"] in ("system", "developer"):
        return messages[0], messages[1:]
    return {"role": "system", "content": ""}, messages
