"""Lays out a whole reply in llguidance's Lark: reasoning, then the asked shape or tool calls."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from baton.services.gateway.reply.parser import THINK, THINK_END, CallSyntax, ReplyRules
from baton.services.gateway.request import NO_PARAMETERS, Chat, Json, Shape

# Between two tokens of JSON: enough to indent, and too little for a small model to get lost in.
WHITESPACE = r"[ ]|\n[ \t]{0,20}"
_ANY = "/(?s:.*)/"
# llguidance would tokenize the text that a grammar forces. Where that spells an added token, it
# would allow only that token, and then refuse it.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Part(NamedTuple):
    name: str
    kind: str
    source: Any


def grammar_parts(
    shape: Shape | None, chat: Chat | None, rules: ReplyRules, token_id: Callable[[str], int | None]
) -> list[Part]:
    """Empty if the reply is free. `token_id` knows the markers that are one added token."""
    calls = chat is not None and bool(chat.tools)
    forced = chat is not None and chat.must_call
    if not (shape or rules.enforced):
        return []
    parts = [_shape_part(shape)] if shape and not forced else []
    lark = _Lark(token_id)
    replies = ["@answer"] if parts else []
    if chat and calls and rules.syntax:
        tools = [tool for tool in chat.tools if tool["name"] in rules.tools]
        parts += [_tool_part(number, tool, chat) for number, tool in enumerate(tools)]
        lark.add_calls(rules.syntax, [tool["name"] for tool in tools], rules.parallel_calls)
        replies.append("calls" if shape or forced else lark.text_or_calls(rules))
    reply = f"({' | '.join(replies)})"
    if rules.reasoning != "no":
        thought = f"{lark.until('thought', THINK_END)} /\\n{{0,2}}/"
        if rules.reasoning == "maybe":
            thought = f"({lark.word(THINK)} {thought})?"
        reply = f"{thought} {reply}"
    return [Part("reply", "lark", "\n".join([_OPTIONS, f"start: {reply}", *lark.rules])), *parts]


def _shape_part(shape: Shape) -> Part:
    source = _schema(shape.source, shape.whitespace) if shape.kind == "json" else shape.source
    return Part("answer", shape.kind, source)


def _tool_part(number: int, tool: Json, chat: Chat) -> Part:
    schema = tool["parameters"] | {"type": "object"}
    if schema == NO_PARAMETERS:
        schema["additionalProperties"] = False
    lenient = tool["name"] not in chat.strict_tools
    return Part(f"tool{number}", "json", _schema(schema, None, lenient=lenient))


def _schema(schema: Json, whitespace: str | None, *, lenient: bool = False) -> Json:
    """`lenient` skips the keywords that llguidance cannot enforce, which otherwise are errors."""
    options: Json = {"lenient": lenient, "whitespace_flexible": False}
    if whitespace != "":
        options["whitespace_pattern"] = whitespace or WHITESPACE
    return schema | {"x-guidance": options}


class _Lark:
    def __init__(self, token_id: Callable[[str], int | None]) -> None:
        self.rules: list[str] = []
        self._token_id = token_id

    def word(self, marker: str) -> str:
        token = self._token_id(marker)
        return _quote(marker) if token is None else f"<[{token}]>"

    def until(self, name: str, marker: str) -> str:
        """Any text up to the first `marker`, and that."""
        if self._token_id(marker) is None:
            self.rules.append(f"{name}[lazy]: {_ANY} {_quote(marker)}")
        else:
            self.rules.append(f"{name}: {self._without(name, marker)} {self.word(marker)}")
        return name

    def add_calls(self, syntax: CallSyntax, names: list[str], parallel: bool) -> None:
        """Defines `calls`, and `opened` for what follows their opening marker."""
        heads = [f'{{"name": {_quote(name)}, "{syntax.key}": ' for name in names]
        each = [f'{_quote(head)} @tool{number} "}}"' for number, head in enumerate(heads)]
        before, between, after = (self._phrase(text, syntax) for text in syntax.layout)
        more = f"({between} call)*" if parallel else ""
        self.rules += [
            f"call: {' | '.join(each)}",
            f'opened: " "? {before} call {more} {after}',
            f"calls: {self.word(syntax.opening)}{'?' if syntax.bare else ''} opened",
        ]

    def text_or_calls(self, rules: ReplyRules) -> str:
        """Free text, in which whatever the parser would take for a call has to be a valid one."""
        assert rules.syntax is not None
        opening = rules.syntax.opening
        if rules.syntax.bare:
            starts = ["{", "[", *([] if rules.reasoning == "no" else [THINK])]
            begun = f"/\\s*/ ({' | '.join(map(_quote, starts))}) {_ANY}"
            self.rules.append(f"PLAIN: {self._without('text', opening)} & ~({begun})")
            return "PLAIN | calls"
        return f"{self._without('text', opening)} | {self.until('lead', opening)} opened"

    def _phrase(self, text: str, syntax: CallSyntax) -> str:
        markers = [each for each in (syntax.opening, syntax.closing) if each]
        pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text)
        return " ".join(self.word(p) if p in markers else _quote(p) for p in pieces if p)

    def _without(self, name: str, marker: str) -> str:
        self.rules.append(f"{name.upper()}: {_ANY} & ~({_ANY} {_quote(marker)} {_ANY})")
        return name.upper()


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
