"""Splits what a model writes into reasoning, text and tool calls."""

import re
import secrets
import string
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec

from baton.services.gateway.reply.formats.base import ReasoningFormat, ToolFormat
from baton.services.gateway.reply.partial_json import JsonPrefix
from baton.services.gateway.reply.scanner import ObjectEnd, Scanner, Steps

_ARGS = "[ARGS]"  # between a name and its arguments in the newer of Mistral's forms
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"]{1,256})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    """One stretch of a reply: reasoning, text, or a single tool call."""

    kind: Kind
    index: int  # its position among the reply's blocks
    text: str = ""  # for a call, its arguments as JSON
    name: str = ""
    call_id: str = ""
    complete: bool = False  # True for a call that has ended and parsed


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


@dataclass(frozen=True, kw_only=True)
class ParserConfig:
    """What the parser looks for in the replies to one prompt. By default, nothing but text."""

    reasoning_format: ReasoningFormat | None = None
    starts_in_reasoning: bool = False  # True if the prompt has opened the reasoning already
    tool_format: ToolFormat | None = None
    tools: Collection[str] = ()  # the names that may be called
    parallel_calls: bool = True
    # True if a grammar keeps calls well-formed. Only then are arguments streamed as they are
    # written: a stream cannot take a call back, and clients repair a fragment and run it.
    enforced: bool = False

    @property
    def markers(self) -> list[str]:
        """The strings that must reach the parser even if they are special tokens."""
        markers = []
        if self.reasoning_format:
            markers += [self.reasoning_format.start, self.reasoning_format.end]
        if self.tool_format:
            markers += filter(None, [self.tool_format.start, self.tool_format.end, _ARGS])
        return markers


class ReplyParser:
    """Parses one choice incrementally. The blocks do not depend on how the text is cut up."""

    def __init__(self, config: ParserConfig) -> None:
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.has_complete_call = False  # True once there is a call that a client can run
        self.reasoning_characters = 0  # the length of the reasoning, with its markers
        self._config = config
        self._scanner = Scanner()
        self._updates: list[tuple[Block, str]] = []
        self._steps = self._parse()

    def push(self, piece: str, *, last: bool) -> list[tuple[Block, str]]:
        """Adds text, and returns the blocks that have grown, each with its new text."""
        self._scanner.buffer += piece
        self._scanner.ended = last
        next(self._steps, None)
        updates, self._updates = self._updates, []
        return updates

    def _parse(self) -> Steps[None]:
        scanner, config = self._scanner, self._config
        tool_format, reasoning = config.tool_format, config.reasoning_format
        if reasoning and (
            config.starts_in_reasoning or (yield from scanner.accept(reasoning.start))
        ):
            yield from self._drop_read()
            yield from scanner.pass_until(reasoning.end, partial(self._write, "reasoning"))
            yield from scanner.accept(reasoning.end)
            self.reasoning_characters = scanner.consumed + scanner.position
            yield from self._drop_read()
        if tool_format and tool_format.start_is_optional:
            yield from self._calls(tool_format)
        opening = tool_format.start if tool_format else None
        while (
            yield from scanner.pass_until(opening, partial(self._write, "text"))
        ) and tool_format:
            yield from scanner.accept(tool_format.start)
            yield from self._calls(tool_format)

    def _calls(self, tool_format: ToolFormat) -> Steps[None]:
        """Parses one call or a list of calls. What is no call stays in the buffer, as text."""
        scanner = self._scanner
        listed = yield from scanner.accept("[")
        while (yield from self._call()):
            scanner.take()
            if not (yield from scanner.accept(",", ";")):
                for closing in filter(None, [listed and "]", tool_format.end]):
                    yield from scanner.accept(closing)
                yield from self._drop_read()
                return

    def _call(self) -> Steps[bool]:
        """Parses `{"name": …, "arguments": {…}}` or `name[ARGS]{…}`. False if it is no call."""
        scanner, end = self._scanner, ObjectEnd()
        named = yield from scanner.accept(*(name + _ARGS for name in self._config.tools))
        if not (yield from scanner.accept("{")):
            return False
        start = scanner.position = scanner.position - 1
        name, call = named.removesuffix(_ARGS), None
        valid_prefix = JsonPrefix(start) if named else None
        while not end.reached and (yield from scanner.characters_left()):
            end.read(scanner)
            if valid_prefix is None and (head := _CALL_HEAD.match(scanner.buffer, start)):
                name, valid_prefix = head[1], JsonPrefix(head.end())
            if self._config.enforced and valid_prefix and name in self._config.tools:
                call = self._stream_arguments(call, name, valid_prefix)
        arguments = scanner.buffer[start : scanner.position]
        if not named:
            name, arguments = _split_call(arguments)
        if name not in self._config.tools or parse_arguments(arguments) is None:
            # A call that has begun to stream and is cut short stays a call, as at OpenAI.
            return call is not None and not end.reached
        # A repeated key can make the finished call differ from what was streamed.
        if not (call and call.name == name and arguments.startswith(call.text)):
            call = self._open_call(name)
        if call:
            self._append(call, arguments[len(call.text) :])
            self.has_complete_call = call.complete = True
        return True

    def _stream_arguments(
        self, call: Block | None, name: str, valid_prefix: JsonPrefix
    ) -> Block | None:
        """Emits the arguments as far as they are valid JSON, opening the call if need be."""
        valid_prefix.read(buffer := self._scanner.buffer)
        call = call or self._open_call(name)
        if call and (text := buffer[valid_prefix.start + len(call.text) : valid_prefix.end]):
            self._append(call, text)
        return call

    def _drop_read(self) -> Steps[None]:
        """Discards what has been read, and any whitespace after it."""
        yield from self._scanner.skip_space()
        self._scanner.take()

    def _open_call(self, name: str) -> Block | None:
        """Starts a call's block. None if parallel calls are off and one call is complete."""
        if self.has_complete_call and not self._config.parallel_calls:
            return None
        # Mistral's templates accept only ids of nine letters and digits.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self.calls.append(Block("call", len(self.blocks), name=name, call_id=call_id))
        self.blocks.append(self.calls[-1])
        return self.calls[-1]

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                self.blocks.append(Block(kind, len(self.blocks)))
            self._append(self.blocks[-1], text)

    def _append(self, block: Block, text: str) -> None:
        block.text += text
        if self._updates and self._updates[-1][0] is block:
            text = self._updates.pop()[1] + text
        self._updates.append((block, text))


def parse_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in `text`, or None if `text` is not one."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _split_call(text: str) -> tuple[str, str]:
    try:
        call = msgspec.json.decode(text, type=_Call)
    except (msgspec.DecodeError, RecursionError):
        return "", ""
    return call.name, bytes(call.arguments or call.parameters).decode()
