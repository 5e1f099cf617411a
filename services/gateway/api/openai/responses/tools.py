"""The kinds of tool that /v1/responses takes. A model knows only functions, so each becomes one."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct

from baton.services.gateway.api.messages import MAX_TOOLS, TOOLS_LIMIT, Function, ToolName
from baton.services.gateway.errors import bad_field
from baton.services.gateway.reply.calls.literals import parse_arguments
from baton.services.gateway.request import Json

TOOL_SEARCH = "tool_search"
INPUT = "input"  # the only argument of the function that stands for a custom tool

_INPUT_HEAD = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
# Whole characters of a JSON string: no part of an escape, and no half of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4})*+'
)


class FunctionTool(Function, tag="function", kw_only=True):
    defer_loading: bool | None = None


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Struct, tag="custom"):
    """A tool whose input is free text."""

    name: ToolName
    description: str | None = None
    format: InputFormat | None = None
    defer_loading: bool | None = None


class Namespace(Struct, tag="namespace"):
    name: ToolName
    tools: Annotated[list[FunctionTool | CustomTool], TOOLS_LIMIT]
    description: str = ""


class ToolSearch(Struct, tag=TOOL_SEARCH):
    """A search for more tools, which only a client can run."""

    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None


class WebSearch(Struct, tag="web_search"):
    """Codex sends this with every request. Nothing could run it, so the model is not told of it."""


Tool = FunctionTool | CustomTool | Namespace | ToolSearch | WebSearch


class Target(NamedTuple):
    """The tool that a function stands for."""

    tool: FunctionTool | CustomTool | ToolSearch
    namespace: str | None
    function: Function


class Toolbox:
    """A request's tools by the names that the model calls, and which of them the prompt lists."""

    def __init__(self, tools: list[Tool]) -> None:
        self.targets: dict[str, Target] = {}
        self.deferred: set[str] = set()  # described by an item, and so not at the prompt's start
        searches = any(isinstance(t, ToolSearch) and t.execution == "client" for t in tools)
        for target in _targets(tools):
            if not (searches and getattr(target.tool, "defer_loading", False)):
                self._add(target)

    @property
    def functions(self) -> list[Function]:
        return [target.function for target in self.targets.values()]

    def load(self, tools: list[Tool]) -> list[Function]:
        """Adds tools that an item of the conversation brings, and returns their functions."""
        loaded = list(_targets(tools))
        # Where the request lists no tools, only the template can tell the model how to call these.
        listed = not self.targets
        for target in loaded:
            if target.function.name not in self.targets and not listed:
                self.deferred.add(target.function.name)
            self._add(target)
        return [target.function for target in loaded if target.function.name in self.deferred]

    def _add(self, target: Target) -> None:
        name = target.function.name
        known = self.targets.setdefault(name, target)
        if (known.namespace, type(known.tool)) != (target.namespace, type(target.tool)):
            raise bad_field("tools", f"two of them would be called {name!r}")
        if len(self.targets) > MAX_TOOLS:
            raise bad_field("tools", f"may be {MAX_TOOLS} at most, counting those in namespaces")


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """A custom tool's input, from the arguments of its function, which may be cut short."""
    parsed = parse_arguments(arguments)
    if parsed is None:
        return InputReader().read(arguments)
    # A model may give its only argument another name.
    text = next(iter(parsed.values())) if len(parsed) == 1 else parsed.get(INPUT)
    return text if isinstance(text, str) else arguments


class InputReader:
    """Decodes a custom tool's input while the arguments of its function are being written."""

    def __init__(self) -> None:
        self.length = 0  # of the input so far
        self._unread, self._begun = "", False

    def read(self, piece: str) -> str:
        """Takes more of the arguments, and returns more of the input."""
        self._unread += piece
        if not self._begun and (head := _INPUT_HEAD.match(self._unread)):
            self._unread, self._begun = self._unread[head.end() :], True
        if not (self._begun and (whole := _CHARACTERS.match(self._unread))):
            return ""
        try:
            text: str = json.loads(f'"{whole[0]}"', strict=False)
            text.encode()
        except ValueError:  # a bad escape, or a lone surrogate
            return ""
        self._unread = self._unread[whole.end() :]
        self.length += len(text)
        return text


def _targets(tools: Iterable[Tool]) -> Iterator[Target]:
    for tool in tools:
        if isinstance(tool, Namespace):
            # It is described once, with its first member.
            about = tool.description and f"{function_name(tool.name, '*')}: {tool.description}\n\n"
            for number, member in enumerate(tool.tools):
                function = _function(member, tool.name, "" if number else about)
                yield Target(member, tool.name, function)
        elif isinstance(tool, ToolSearch):
            if tool.execution == "client":
                yield Target(tool, None, Function(TOOL_SEARCH, tool.description, tool.parameters))
        elif not isinstance(tool, WebSearch):
            yield Target(tool, None, _function(tool, None, ""))


def _function(tool: FunctionTool | CustomTool, namespace: str | None, preface: str) -> Function:
    name, description = function_name(namespace, tool.name), preface + (tool.description or "")
    if isinstance(tool, FunctionTool):
        return Function(name, description, tool.parameters, tool.strict)
    about = "The tool's whole input, as plain text."
    if tool.format and tool.format.definition:
        about += f" It must match this {tool.format.syntax} grammar:\n{tool.format.definition}"
    properties = {INPUT: {"type": "string", "description": about}}
    return Function(
        name, description, {"type": "object", "properties": properties, "required": [INPUT]}
    )
