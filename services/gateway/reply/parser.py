"""Splits what a model writes into reasoning, text and tool calls."""

import re
import secrets
import string
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec

from baton.services.gateway.reply.partial_json import JsonPrefix
from baton.services.gateway.reply.scanner import ObjectEnd, Scanner, Steps

THINK, THINK_END = "<think>", "</think>"

_ARGS = "[ARGS]"
_CALL_HEAD = re.compile(
    r'\{\s*"name"\s*:\s*"([^"]{1,256})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass(frozen=True)
class CallSyntax:
    sign: str  # in a chat template, it shows that the model writes calls this way
    opening: str
    layout: tuple[str, str, str]  # after the opening: what is before, between and after the calls
    closing: str | None = None
    bare: bool = False  # whether a reply may begin with a call that has no opening
    key: str = "arguments"


CALL_SYNTAXES = {
    "hermes": CallSyntax(
        "<tool_call>",
        "<tool_call>",
        ("\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
        "</tool_call>",
    ),
    "mistral": CallSyntax("[TOOL_CALLS]", "[TOOL_CALLS]", ("[", ", ", "]")),
    "llama3_json": CallSyntax(
        '"parameters": ', "<|python_tag|>", ("", "; ", ""), bare=True, key="parameters"
    ),
}
# For a model with no syntax of its own, when a grammar makes it call.
PLAIN_CALLS = CALL_SYNTAXES["llama3_json"]

Kind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class Block:
    kind: Kind
    index: int  # among the reply's blocks
    text: str = ""  # of a call, its arguments
    name: str = ""
    call_id: str = ""
    whole: bool = False  # of a call: it has ended, and has parsed


class _Call(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


@dataclass(frozen=True)
class ReplyRules:
    """What to look for in the replies to one prompt."""

    reasoning: Literal["no", "maybe", "begun"] = "no"
    syntax: CallSyntax | None = None
    tools: Collection[str] = ()
    parallel_calls: bool = True
    # Whether a grammar keeps calls well-formed. Only then does one leave as it is written: a stream
    # cannot take it back, and clients repair a fragment into a call that they run.
    enforced: bool = False

    @property
    def markers(self) -> list[str]:
        """These must reach the parser even if they are special tokens."""
        markers = [] if self.reasoning == "no" else [THINK, THINK_END]
        if self.syntax:
            markers += filter(None, [self.syntax.opening, self.syntax.closing, _ARGS])
        return markers


class Reply:
    """One choice. Its blocks do not depend on how the text is cut into pieces."""

    def __init__(self, rules: ReplyRules) -> None:
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.called = False  # whether there is a call that a client can run
        self.reasoning_characters = 0  # as written, with the markers
        self._rules = rules
        self._scanner = Scanner()
        self._news: list[tuple[Block, str]] = []
        self._steps = self._parse()

    def push(self, piece: str, *, last: bool) -> list[tuple[Block, str]]:
        """The blocks that have grown, each with its new text."""
        self._scanner.held += piece
        self._scanner.ended = last
        next(self._steps, None)
        news, self._news = self._news, []
        return news

    def _parse(self) -> Steps[None]:
        scanner, syntax, reasoning = self._scanner, self._rules.syntax, self._rules.reasoning
        if reasoning == "begun" or (reasoning == "maybe" and (yield from scanner.accept(THINK))):
            yield from self._drop_read()
            yield from scanner.pass_until(THINK_END, partial(self._write, "reasoning"))
            yield from scanner.accept(THINK_END)
            self.reasoning_characters = scanner.taken + scanner.at
            yield from self._drop_read()
        if syntax and syntax.bare:
            yield from self._calls(syntax)
        opening = syntax.opening if syntax else None
        while (yield from scanner.pass_until(opening, partial(self._write, "text"))) and syntax:
            yield from scanner.accept(syntax.opening)
            yield from self._calls(syntax)

    def _calls(self, syntax: CallSyntax) -> Steps[None]:
        """One call, or a list of them. What has been read and is no call stays held, as text."""
        scanner = self._scanner
        listed = yield from scanner.accept("[")
        while (yield from self._call()):
            scanner.take()
            if not (yield from scanner.accept(",", ";")):
                for closing in filter(None, [listed and "]", syntax.closing]):
                    yield from scanner.accept(closing)
                yield from self._drop_read()
                return

    def _call(self) -> Steps[bool]:
        """Either `{"name": …, "arguments": {…}}` or `name[ARGS]{…}`."""
        scanner, end = self._scanner, ObjectEnd()
        named = yield from scanner.accept(*(name + _ARGS for name in self._rules.tools))
        if not (yield from scanner.accept("{")):
            return False
        start = scanner.at = scanner.at - 1
        name, call = named.removesuffix(_ARGS), None
        sound = JsonPrefix(start) if named else None
        while not end.reached and (yield from scanner.characters_left()):
            end.read(scanner)
            if sound is None and (head := _CALL_HEAD.match(scanner.held, start)):
                name, sound = head[1], JsonPrefix(head.end())
            if self._rules.enforced and sound and name in self._rules.tools:
                call = self._send_early(call, name, sound)
        arguments = scanner.held[start : scanner.at]
        if not named:
            name, arguments = _split_call(arguments)
        if name not in self._rules.tools or parse_arguments(arguments) is None:
            # One that has been opened and is cut short stays a call, as at OpenAI.
            return call is not None and not end.reached
        # A key that comes twice can change the call.
        if not (call and call.name == name and arguments.startswith(call.text)):
            call = self._open_call(name)
        if call:
            self._grow(call, arguments[len(call.text) :])
            self.called = call.whole = True
        return True

    def _send_early(self, call: Block | None, name: str, sound: JsonPrefix) -> Block | None:
        sound.read(held := self._scanner.held)
        call = call or self._open_call(name)
        if call and (text := held[sound.start + len(call.text) : sound.end]):
            self._grow(call, text)
        return call

    def _drop_read(self) -> Steps[None]:
        """And the space after it."""
        yield from self._scanner.skip_space()
        self._scanner.take()

    def _open_call(self, name: str) -> Block | None:
        if self.called and not self._rules.parallel_calls:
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
            self._grow(self.blocks[-1], text)

    def _grow(self, block: Block, text: str) -> None:
        block.text += text
        if self._news and self._news[-1][0] is block:
            text = self._news.pop()[1] + text
        self._news.append((block, text))


def parse_arguments(text: str) -> dict[str, Any] | None:
    """None unless `text` is a JSON object."""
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
