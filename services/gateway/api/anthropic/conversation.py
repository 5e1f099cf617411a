"""The conversation of a Messages request, and how it becomes a `Chat`."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Struct, field

from baton.services.gateway.api.messages import (
    MESSAGES_LIMIT,
    TOOLS_LIMIT,
    Function,
    TextPart,
    ToolMode,
    ToolName,
    joined,
    text_of,
    text_of_part,
    tool_call,
    tool_definitions,
    tool_fields,
    tool_result,
    unreadable,
)
from baton.services.gateway.api.structured_outputs import ResponseFormat
from baton.services.gateway.errors import bad_field
from baton.services.gateway.media_sources import MediaSource
from baton.services.gateway.request import Chat, Json, TokenBudget

UNREADABLE = "unreadable"  # the type of a source whose PDF gave no text

# Claude Code's first line is for Anthropic's servers. It varies, which would spoil every prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_TOOL_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class Source(Struct):
    type: str
    data: str = ""
    url: str = ""
    content: str | list[TextPart] = ""


class ResultBlock(TextPart):
    """A block that may also be inside a tool's result."""

    source: str | Source = ""  # a search result's address, or a document
    title: str | None = None
    context: str | None = None
    content: str | list[TextPart] | None = None
    tool_name: str = ""


class ChangedTool(Struct):
    type: Literal["tool_reference"]
    name: ToolName


class ContentBlock(ResultBlock):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = field(default_factory=dict)
    tool_use_id: str = ""
    content: str | list[ResultBlock] | None = None  # type: ignore[assignment]
    is_error: bool | None = None
    tool: ChangedTool | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class Tool(Struct):
    name: ToolName
    type: str = "custom"
    input_schema: Json | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Struct):
    type: str
    budget_tokens: TokenBudget | None = None


class OutputConfig(Struct, frozen=True):
    effort: str | None = None
    format: ResponseFormat | None = None


class Conversation(Struct, kw_only=True):
    model: str = ""
    messages: Annotated[list[Turn], MESSAGES_LIMIT]
    system: str | list[TextPart] = ""
    tools: Annotated[list[Tool], TOOLS_LIMIT] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = {}


def read_chat(body: Conversation) -> Chat:
    choice = body.tool_choice
    named = choice.name if choice.type == "tool" else None
    reader = _Reader(body.tools, named)
    system = _BILLING_HEADER.sub("", text_of("system", body.system))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for number, turn in enumerate(body.messages):
        messages += reader.messages(f"messages[{number}].content", turn)
    begun = messages[-1]["role"] == "assistant"
    mode, parallel = _TOOL_MODES[choice.type], not choice.disable_parallel_tool_use
    return Chat(
        messages=messages,
        add_generation_prompt=not begun,
        continue_final_message=begun,
        reasoning_effort=body.output_config.effort,
        thinking=body.thinking.type != "disabled" if body.thinking else None,
        thinking_budget=body.thinking.budget_tokens if body.thinking else None,
        variables=body.chat_template_kwargs,
        deferred_tools=frozenset(reader.loaded),
        **tool_fields(reader.callable_functions(), mode, named, parallel),
    )


class _Reader:
    """Converts turns to template messages, and notes which deferred tools they load."""

    def __init__(self, tools: list[Tool], forced: str | None) -> None:
        self.loaded: set[str] = set()
        self._functions: dict[str, Function] = {}
        for number, tool in enumerate(tools):
            if tool.input_schema is None and tool.type != "custom":
                problem = f"{tool.type[:40]!r} is not supported, only tools with an `input_schema`"
                raise bad_field(f"tools[{number}].type", problem)
            if tool.input_schema is None:
                raise bad_field(f"tools[{number}].input_schema", "is required")
            function = Function(tool.name, tool.description, tool.input_schema, tool.strict)
            self._functions[tool.name] = function
        self._deferred = {tool.name for tool in tools if tool.defer_loading} - {forced}
        if self._deferred == self._functions.keys():  # no tool is left that could load another
            self._deferred = set()

    def callable_functions(self) -> list[Function]:
        hidden = self._deferred - self.loaded
        return [function for name, function in self._functions.items() if name not in hidden]

    def messages(self, path: str, turn: Turn) -> list[Json]:
        """The messages of one turn, in which each tool result is a message."""
        if isinstance(turn.content, str):
            return [{"role": turn.role, "content": turn.content}]
        message: Json = {"role": turn.role}
        results: list[Json] = []
        texts, thoughts = [], []
        for number, block in enumerate(turn.content):
            where = f"{path}[{number}]"
            if block.type == "tool_result":
                results.append(self._result(where, block))
            elif block.type == "tool_use":
                call = tool_call(block.id, block.name, block.input)
                message.setdefault("tool_calls", []).append(call)
            elif block.type in ("thinking", "redacted_thinking"):  # the second is only ciphertext
                thoughts.append(block.thinking)
            elif block.type == "tool_addition" and block.tool:
                texts.append(self._load(block.tool.name))
            elif block.type == "tool_removal" and block.tool:
                texts.append(f"You can no longer call the tool {block.tool.name}.")
            else:  # Claude Code puts a file that it has read after the result
                texts.append(self._text(where, block, from_tool=bool(results)))
        if any(thoughts):
            message["reasoning_content"] = joined(thoughts)
        message["content"] = "\n".join(texts)
        return [*results, message] if texts or not results else results

    def _result(self, path: str, block: ContentBlock) -> Json:
        content = block.content or ""
        if not isinstance(content, str):
            content = "\n".join(
                self._text(f"{path}.content[{number}]", each, from_tool=True)
                for number, each in enumerate(content)
            )
        content = tool_result(content, is_error=block.is_error)
        return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}

    def _text(self, path: str, block: ResultBlock, *, from_tool: bool) -> str:
        source = block.source
        if block.type == "tool_reference":
            return self._load(block.tool_name)
        if block.type == "search_result" and isinstance(source, str):
            return _headed([block.title, source], text_of(f"{path}.content", block.content))
        if block.type == "document" and isinstance(source, Source):
            if source.type in ("text", "content"):
                text = source.data or text_of(f"{path}.source.content", source.content)
                return _headed([block.title, block.context], text)
            if not from_tool:
                # `documents.py` has left the reason for which it could not read a file.
                problem = source.data[:300] if source.type == UNREADABLE else "send it in base64"
                raise bad_field(f"{path}.source", f"could not process PDF: {problem}")
        if block.type == "image" and isinstance(source, Source) and (source.data or source.url):
            url, note = source.url or f"data:;base64,{source.data}", unreadable(block.type)
            return MediaSource(path, "image", [url], fallback=note if from_tool else None).as_text()
        if block.type == "image" and not from_tool:
            raise bad_field(f"{path}.source", "an 'image' needs `data` in base64, or a `url`")
        if from_tool and block.type in ("document", "image"):
            return unreadable(block.type)
        return text_of_part(path, block)

    def _load(self, name: str) -> str:
        """Makes a deferred tool callable. It is described here, so that the prefix is unchanged."""
        if name not in self._functions:
            return f"The tool {name} is not available."
        if name not in self._deferred or name in self.loaded:
            return f"You can call the tool {name}."
        self.loaded.add(name)
        return tool_definitions([self._functions[name]])


def _headed(heading: Sequence[str | None], text: str) -> str:
    return joined([*filter(None, heading), text])
