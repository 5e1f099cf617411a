"""Writes a reply's grammar in llguidance's Lark: reasoning, then the output or tool calls."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from baton.services.gateway.reply.formats.base import ToolFormat
from baton.services.gateway.reply.parser import ParserConfig
from baton.services.gateway.request import NO_PARAMETERS, Chat, Json, OutputConstraint

# Whitespace allowed in JSON: enough to indent, and too little for a small model to loop in.
WHITESPACE = r"[ ]|\n[ \t]{0,20}"
_ANY = "/(?s:.*)/"
# llguidance would tokenize the text that a grammar forces. Where that spells an added token, it
# would allow only that token, and then refuse it.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Part(NamedTuple):
    """One sub-grammar: a Lark text, a JSON schema, a regex or a list of choices."""

    name: str
    kind: str
    source: Any


def grammar_parts(
    constraint: OutputConstraint | None,
    chat: Chat | None,
    config: ParserConfig,
    token_id: Callable[[str], int | None],
) -> list[Part]:
    """The parts of a reply's grammar, or none if the reply is unconstrained.

    `token_id` gives the id of a marker that is one added token, and None for any other.
    """
    calls = chat is not None and bool(chat.tools)
    forced = chat is not None and chat.must_call
    if not (constraint or config.enforced):
        return []
    parts = [_constraint_part(constraint)] if constraint and not forced else []
    lark = _Lark(token_id)
    replies = ["@answer"] if parts else []
    if chat and calls and config.tool_format:
        tools = [tool for tool in chat.tools if tool["name"] in config.tools]
        parts += [_tool_part(number, tool, chat) for number, tool in enumerate(tools)]
        lark.add_calls(config.tool_format, [tool["name"] for tool in tools], config.parallel_calls)
        replies.append("calls" if constraint or forced else lark.text_or_calls(config))
    reply = f"({' | '.join(replies)})"
    if reasoning := config.reasoning_format:
        thought = f"{lark.until('thought', reasoning.end)} /\\n{{0,2}}/"
        if not config.starts_in_reasoning:
            thought = f"({lark.marker(reasoning.start)} {thought})?"
        reply = f"{thought} {reply}"
    return [Part("reply", "lark", "\n".join([_OPTIONS, f"start: {reply}", *lark.lines])), *parts]


def _constraint_part(constraint: OutputConstraint) -> Part:
    source = (
        _schema(constraint.source, constraint.whitespace)
        if constraint.kind == "json"
        else constraint.source
    )
    return Part("answer", constraint.kind, source)


def _tool_part(number: int, tool: Json, chat: Chat) -> Part:
    schema = tool["parameters"] | {"type": "object"}
    if schema == NO_PARAMETERS:
        schema["additionalProperties"] = False
    lenient = tool["name"] not in chat.strict_tools
    return Part(f"tool{number}", "json", _schema(schema, None, lenient=lenient))


def _schema(schema: Json, whitespace: str | None, *, lenient: bool = False) -> Json:
    """Adds llguidance's options. `lenient` ignores keywords that it cannot enforce."""
    options: Json = {"lenient": lenient, "whitespace_flexible": False}
    if whitespace != "":
        options["whitespace_pattern"] = whitespace or WHITESPACE
    return schema | {"x-guidance": options}


class _Lark:
    """Collects the rules of a Lark grammar. Methods return expressions that refer to them."""

    def __init__(self, token_id: Callable[[str], int | None]) -> None:
        self.lines: list[str] = []
        self._token_id = token_id

    def marker(self, marker: str) -> str:
        """Matches `marker`, as its token if it is a single added token."""
        token = self._token_id(marker)
        return _quote(marker) if token is None else f"<[{token}]>"

    def until(self, name: str, marker: str) -> str:
        """Matches any text up to and including the first `marker`."""
        if self._token_id(marker) is None:
            self.lines.append(f"{name}[lazy]: {_ANY} {_quote(marker)}")
        else:
            self.lines.append(f"{name}: {self._without(name, marker)} {self.marker(marker)}")
        return name

    def add_calls(self, tool_format: ToolFormat, names: list[str], parallel: bool) -> None:
        """Defines the rules `calls`, and `opened` for what follows the start marker."""
        heads = [f'{{"name": {_quote(name)}, "{tool_format.arguments_key}": ' for name in names]
        each = [f'{_quote(head)} @tool{number} "}}"' for number, head in enumerate(heads)]
        layout = (tool_format.before_calls, tool_format.between_calls, tool_format.after_calls)
        before, between, after = (self._phrase(text, tool_format) for text in layout)
        optional = "?" if tool_format.start_is_optional else ""
        more = f"({between} call)*" if parallel else ""
        self.lines += [
            f"call: {' | '.join(each)}",
            f'opened: " "? {before} call {more} {after}',
            f"calls: {self.marker(tool_format.start)}{optional} opened",
        ]

    def text_or_calls(self, config: ParserConfig) -> str:
        """Matches free text, in which whatever the parser would take for a call must be valid."""
        assert config.tool_format is not None
        opening = config.tool_format.start
        if config.tool_format.start_is_optional:
            starts = [
                "{",
                "[",
                *([config.reasoning_format.start] if config.reasoning_format else []),
            ]
            begun = f"/\\s*/ ({' | '.join(map(_quote, starts))}) {_ANY}"
            self.lines.append(f"PLAIN: {self._without('text', opening)} & ~({begun})")
            return "PLAIN | calls"
        return f"{self._without('text', opening)} | {self.until('lead', opening)} opened"

    def _phrase(self, text: str, tool_format: ToolFormat) -> str:
        markers = [each for each in (tool_format.start, tool_format.end) if each]
        pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text)
        return " ".join(self.marker(p) if p in markers else _quote(p) for p in pieces if p)

    def _without(self, name: str, marker: str) -> str:
        """Matches any text that does not contain `marker`."""
        self.lines.append(f"{name.upper()}: {_ANY} & ~({_ANY} {_quote(marker)} {_ANY})")
        return name.upper()


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
