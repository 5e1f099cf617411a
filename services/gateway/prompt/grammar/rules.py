"""Collects the rules and sub-grammars of a grammar in llguidance's Lark.

llguidance's lexer is greedy and never backtracks: of the lexemes that may come next it follows all,
until none can go on. So rules keep each word, and each run of whitespace, a lexeme of its own.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from baton.proto.sampling import MAX_GRAMMAR_CHARACTERS
from baton.services.gateway.reply.formats.base import around_token, pieces_of
from baton.services.gateway.request import Json

# Whitespace allowed in JSON: enough to indent, and too little for a small model to loop in.
WHITESPACE = r"[ ]|\n[ \t]{0,20}"
ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}|\n[ ]{2,8}/?"  # where a format has whitespace
# llguidance would tokenize the text that a grammar forces. Where that spells an added token, it
# would allow only that token, and then refuse it.
_OPTIONS = '%llguidance {"no_forcing": true}'


class GrammarError(Exception):
    """No grammar can be written for a request. The message is for the client."""


class Part(NamedTuple):
    """One sub-grammar: a Lark text, a JSON schema, a regex or a list of choices."""

    name: str
    kind: str
    source: Any


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def json_grammar(schema: Json, whitespace: str | None = None, *, lenient: bool = False) -> Json:
    """Adds llguidance's options. `lenient` ignores keywords that it cannot enforce."""
    options: Json = {"lenient": lenient, "whitespace_flexible": False}
    if whitespace != "":
        options["whitespace_pattern"] = whitespace or WHITESPACE
    return schema | {"x-guidance": options}


class Rules:
    """A grammar being written. Methods return expressions, and define the rules that those need.

    `token_id` gives the id of a marker that is one added token, and None for any other.
    """

    def __init__(self, token_id: Callable[[str], int | None]) -> None:
        self.token_id = token_id
        self._lines: list[str] = []
        self._parts: list[Part] = []
        self._names: dict[str, str] = {}  # of what is defined, by its text
        self._count = self._size = 0

    def parts(self, start: str) -> list[Part]:
        lark = "\n".join([_OPTIONS, f"start: {start}", *self._lines])
        return [Part("reply", "lark", lark), *self._parts]

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._count_work(body)
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        if not (name := self._known(body)):
            name = self._names[body] = self.new_name()
            self.define(name, body)
        return name

    def lexeme(self, body: str) -> str:
        """Matches `body`, which has only strings and regular expressions, as one lexeme."""
        if not (name := self._known(key := f"lexeme {body}")):
            name = self._names[key] = self.new_name().upper()
            self.define(name, body)
        return name

    def part(self, kind: str, source: Any) -> str:
        if not (name := self._known(key := kind + msgspec.json.encode(source).decode())):
            self._parts.append(Part(self.new_name(), kind, source))
            name = self._names[key] = f"@{self._parts[-1].name}"
        return name

    def word(self, text: str) -> str:
        """Matches `text`, with its token if it is a tag that is or holds one added token."""
        before, inner, after = around_token(text)
        token = self.token_id(inner) if text[0] in "<[" and len(text) > 2 else None
        if token is None:
            return quote(text)
        return f"{before and quote(before)} <[{token}]> {after and quote(after)}".strip()

    def is_token(self, text: str) -> bool:
        return self.word(text) != quote(text)

    def phrase(self, text: str, fields: dict[str, str] | None = None) -> str:
        """Matches a format's string. `fields` has an expression for each of its placeholders."""
        fields = fields or {}
        return " ".join(
            SPACE if piece.isspace() else fields.get(piece) or self.word(piece)
            for piece in pieces_of(text)
        )

    def marker(self, text: str) -> str:
        """Matches exactly `text`, whose tags may be tokens."""
        pieces = pieces_of(text)
        return " ".join(map(self.word, pieces)) if any(map(self.is_token, pieces)) else quote(text)

    def without(self, *words: str) -> str:
        """A lexeme for any text that has none of `words`."""
        return self.lexeme(f"{ANY} & ~({ANY} {either(map(quote, words))} {ANY})" if words else ANY)

    def through(self, text: str, word: str) -> str:
        """Matches the lexeme `text`, which must be without `word`, and then `word`."""
        if not self.is_token(word):
            return self.lexeme(f"{text} {quote(word)}")
        if before := around_token(word)[0]:  # `text` alone would swallow it
            text = self.lexeme(f"{text} {quote(before)}")
        return f"{text} {self.word(word).removeprefix(quote(before))}"

    def not_starting(self, text: str, words: Iterable[str]) -> str:
        """The lexeme `text`, where it does not begin with whitespace and one of `words`."""
        starts = list(map(quote, words))
        return self.lexeme(rf"{text} & ~(/\s*/ {either(starts)} {ANY})") if starts else text

    def _known(self, text: str) -> str | None:
        self._count_work(text)
        return self._names.get(text)

    def _count_work(self, text: str) -> None:
        """Stops early on a small schema whose references expand to far more than will compile."""
        self._size += len(text)
        if self._size > 8 * MAX_GRAMMAR_CHARACTERS:
            raise GrammarError(f"its grammar may have {MAX_GRAMMAR_CHARACTERS} bytes at most")
