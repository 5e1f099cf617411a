"""Reads values in JSON, Python or Gemma's notation, and writes them as JSON."""

import re
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any

import msgspec

from baton.services.gateway.reply.formats.base import JSON, Literals
from baton.services.gateway.reply.scanner import MismatchError, Scanner, Send, Steps

MAX_DEPTH = 100
MAX_KEY_CHARACTERS = 256

_SCALAR = re.compile(r"[-+.\w]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_BARE_KEY = re.compile(r"""[^][=:(){},"'<\n]*""")
_JSON_WORDS = {word: word for word in ("true", "false", "null")}
_WORDS = _JSON_WORDS | {"True": "true", "False": "false", "None": "null"}

_JSON_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_PYTHON_ESCAPES = _JSON_ESCAPES | {"'": "'", "a": "\a", "v": "\v", "\n": ""}
_JSON_CODE = re.compile(r"u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|u[0-9a-fA-F]{4}")
_PYTHON_CODE = re.compile(_JSON_CODE.pattern + r"|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|[0-7]{1,3}")
_LONGEST_CODE = len(r"ud83d\ude00")


def parse_arguments(text: str) -> dict[str, Any] | None:
    """The JSON object in `text`, or None if `text` is not one."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def escaped(text: str) -> str:
    """`text` as the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


@dataclass
class LiteralReader:
    """Sends `write` the JSON for what it reads. What it has sent can always begin a JSON value.

    It forgives what has only one meaning: a line break in a string, and a comma after a last item.
    """

    scanner: Scanner
    notation: Literals
    write: Send
    # Punctuation that waits for what follows it. So a string that a stray quote has ended too soon
    # stays open, and a client's partial parser does not take it for whole.
    _held: str = ""

    def arguments(self) -> Steps[None]:
        """Reads a call's arguments, and writes all but their closing brace."""
        opener, closer = self.notation.brackets
        yield from self.scanner.expect([opener])
        yield from self._items("{", closer, 0)
        self._emit("")

    def value(self) -> Steps[None]:
        yield from self._value(0)
        self._emit("")

    def string(self, *, may_be_bare: bool = False) -> Steps[str]:
        """Reads a key or a name, and returns it without writing it."""
        parts: list[str] = []
        if quote := (yield from self.scanner.accept(*self.notation.quotes)):
            yield from self._characters(quote, parts.append)
            return "".join(parts)
        if may_be_bare:
            yield from self.scanner.skip_space()
            if key := (yield from self.scanner.read(_BARE_KEY, MAX_KEY_CHARACTERS)):
                return key.rstrip()
        raise MismatchError

    def _value(self, depth: int) -> Steps[None]:
        opener = yield from self.scanner.accept("{", "[", *self.notation.quotes)
        if opener in ("{", "["):
            closer = "}" if opener == "{" else "]"
            yield from self._items(opener, closer, depth + 1)
            self._emit(closer)
        elif opener:
            self._emit('"')
            yield from self._characters(opener, lambda text: self.write(escaped(text)))
            self._held = '"'
        else:
            yield from self._scalar()

    def _emit(self, text: str) -> None:
        self.write(self._held + text)
        self._held = ""

    def _items(self, opener: str, closer: str, depth: int) -> Steps[None]:
        if depth > MAX_DEPTH:
            raise MismatchError
        scanner, comma, are_keywords = self.scanner, "", closer == ")"
        self._emit(opener)
        while not (yield from scanner.accept(closer)):
            self._held += comma
            if opener == "{":
                key = yield from self.string(may_be_bare=are_keywords or bool(self.notation.quote))
                yield from scanner.expect(["=" if are_keywords else ":"])
                self._emit(f'"{escaped(key)}": ')
            yield from self._value(depth)
            if not (yield from scanner.accept(",")):
                yield from scanner.expect([closer])
                return
            comma = ", "

    def _scalar(self) -> Steps[None]:
        yield from self.scanner.skip_space()
        word = yield from self.scanner.read(_SCALAR)
        words = _JSON_WORDS if self.notation == JSON else _WORDS
        # A number at the very end of the text may lack some of its digits.
        if not (word in words or _NUMBER.fullmatch(word)) or not (yield from self.scanner.ahead(1)):
            raise MismatchError
        self._emit(words.get(word, word))

    def _characters(self, quote: str, send: Send) -> Steps[None]:
        """Reads the rest of a string, and sends its characters."""
        stops = (quote,) if quote == self.notation.quote else (quote, "\\")
        while (yield from self.scanner.pass_to_closer(stops, send)) != quote:
            send((yield from self._escape()))

    def _escape(self) -> Steps[str]:
        scanner, is_python = self.scanner, self.notation.is_python
        letter = yield from scanner.ahead(1)
        if (plain := (_PYTHON_ESCAPES if is_python else _JSON_ESCAPES).get(letter)) is not None:
            scanner.seek(scanner.offset + 1)
            return plain
        if is_python and letter not in "uUxN01234567":
            return "\\"  # as in Python, which leaves an unknown escape alone
        following = yield from scanner.ahead(_LONGEST_CODE)
        if not (code := (_PYTHON_CODE if is_python else _JSON_CODE).match(following)):
            raise MismatchError
        try:
            text = f"\\{code[0]}".encode().decode("unicode_escape")
            text = text.encode("utf-16", "surrogatepass").decode("utf-16")  # joins a pair
        except UnicodeError:
            raise MismatchError from None
        scanner.seek(scanner.offset + code.end())
        return text


def literal_as_json(text: str, notation: Literals) -> str | None:
    """The JSON for `text` if it is one value in `notation`, or else None."""
    scanner, parts = Scanner(), list[str]()
    scanner.feed(text + " ")
    scanner.ended = True

    def read() -> Steps[None]:
        yield from LiteralReader(scanner, notation, parts.append).value()
        if not (yield from scanner.at_end()):
            raise MismatchError

    try:
        next(read(), None)
    except MismatchError:
        return None
    return "".join(parts)
