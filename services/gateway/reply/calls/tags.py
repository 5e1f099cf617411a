"""Reads arguments that are written between tags, as in `<parameter=city>Oslo</parameter>`.

Such values have no quotes and no escapes. So their types come from the tool's schema, and a closing
tag ends a value only if the call goes on from there.
"""

import re
from dataclasses import dataclass, field

from baton.services.gateway.reply.calls import schemas
from baton.services.gateway.reply.calls.literals import (
    MAX_KEY_CHARACTERS,
    LiteralReader,
    escaped,
    literal_as_json,
    parse_arguments,
)
from baton.services.gateway.reply.formats.base import PYTHON, Tags
from baton.services.gateway.reply.scanner import MismatchError, Scanner, Send, Steps, discard
from baton.services.gateway.request import Json

_KEY = re.compile(r'[^<>"\n]*')
_LONGEST_SCALAR = 64  # a longer text that may be a string is not taken for a number


@dataclass
class _Value:
    """Writes an unquoted value as JSON: as it arrives, once it is known to be a string."""

    types: set[str]
    write: Send
    _held: list[str] = field(default_factory=list)
    _length: int = 0
    _is_string: bool = False

    def add(self, text: str) -> None:
        if self._is_string:
            self.write(escaped(text))
            return
        self._held.append(text)
        was_short = self._length <= _LONGEST_SCALAR
        self._length += len(text)
        if self.types == {"string"}:
            self._begin_string()
        elif "string" in self.types and was_short and self._length > _LONGEST_SCALAR:
            first = "".join(self._held)[:_LONGEST_SCALAR].lstrip()[:1]
            if {"[": "array", "{": "object"}.get(first) not in self.types:
                self._begin_string()

    def end(self) -> None:
        if not self._is_string:
            literal = literal_as_json("".join(self._held), PYTHON)
            if literal and self._takes(literal):
                self.write(literal)
                return
            self._begin_string()
        self.write('"')

    def _takes(self, literal: str) -> bool:
        if (parsed := parse_arguments(f'{{"value": {literal}}}')) is None:
            return False
        # A value of the wrong type is passed on, for the client to tell the model.
        others = self.types - {"string"}
        return others == self.types or schemas.has_type(parsed["value"], others)

    def _begin_string(self) -> None:
        self._is_string = True
        self.write('"' + escaped("".join(self._held)))


@dataclass
class TagReader:
    """Reads the arguments of one call, and sends `write` their JSON without its closing brace."""

    scanner: Scanner
    tags: Tags
    write: Send
    schema: Json
    tail: tuple[str, ...]  # the words that follow the arguments
    call_starts: tuple[str, ...]  # the words with which another call could begin
    enforced: bool
    _is_marked_string: bool = False  # what the last opening tag said, in a format whose tags do

    def arguments(self) -> Steps[None]:
        declared = schemas.properties_of(self.schema)
        self._missing = set(declared)
        self.write("{")
        comma = ""
        while (key := (yield from self._key())) is not None:
            self._missing.discard(key)
            self.write(f'{comma}"{escaped(key)}": ')
            yield from self._value(declared.get(key, self.schema.get("additionalProperties")))
            comma = ", "
        if not (yield from self.scanner.peek(self.tail[0])):
            raise MismatchError

    def _key(self) -> Steps[str | None]:
        """Reads the tags that open an argument, and returns its key. Else reads nothing."""
        scanner, start, key = self.scanner, self.scanner.offset, ""
        for word in self.tags.opener:
            if word == "{key}":
                key = (yield from scanner.read(_KEY, MAX_KEY_CHARACTERS)).strip()
            elif word == "{is_string}":
                self._is_marked_string = (yield from scanner.read(_KEY, len("false"))) == "true"
            elif not (yield from scanner.accept_or_end(word)):
                scanner.seek(start)
                return None
        if not (yield from scanner.ahead(1)):
            raise MismatchError
        return key

    def _value(self, schema: object) -> Steps[None]:
        scanner, types = self.scanner, schemas.types_of(schema, self.schema)
        is_literal = self.enforced and schemas.needs_quotes(schema or {}, self.schema)
        if is_literal or ("string" not in types and (yield from scanner.peek("[", "{"))):
            yield from LiteralReader(scanner, PYTHON, self.write).value()
            yield from scanner.expect([self.tags.closer])
            return
        if self.tags.padding:
            yield from scanner.accept_here(self.tags.padding)
        members = schemas.alternatives(schema or {}, self.schema) if self._is_marked_string else ()
        value = _Value({"string"} if {"type": "string"} in (members or ()) else types, self.write)
        yield from self._text(value.add)
        value.end()

    def _text(self, send: Send) -> Steps[None]:
        """Sends an unquoted value, and reads its closing tag."""
        scanner, tags = self.scanner, self.tags
        closers = (tags.padding + tags.closer, tags.closer)
        openers = ("\n" + tags.opener[0], tags.opener[0])
        stops = (*closers, *openers, *self.call_starts)
        # The text may itself show a call: these count its open arguments, and note its start.
        depth, shows_call = 0, False
        while True:
            found = yield from scanner.pass_to_closer(stops, send)
            after = scanner.offset
            if found in closers:
                if (yield from self._call_goes_on(depth, shows_call=shows_call)):
                    scanner.seek(after)
                    return
                depth = max(depth - 1, 0)
            elif found in openers:
                scanner.seek(after - len(found))
                key = yield from self._key()
                may_be_next = found == openers[0] and not (depth or shows_call or self.enforced)
                if may_be_next and key in self._missing:  # the model forgot the closing tag
                    scanner.seek(after - len(found))
                    return
                depth += key is not None
            else:
                shows_call = True
            scanner.seek(after)
            send(found)

    def _call_goes_on(self, depth: int, *, shows_call: bool) -> Steps[bool]:
        """True if what follows a closing tag is the next argument, or the end of the call."""
        scanner, closer = self.scanner, self.tags.closer
        if (key := (yield from self._key())) is not None:
            return not depth or key in self._missing
        for word in self.tail:
            if not (yield from scanner.accept_or_end(word)):
                return False
        if self.enforced:
            return True
        # These tags too were part of the text if a closing tag follows that no call has opened.
        starts = () if depth and shows_call else self.call_starts
        return (yield from scanner.pass_until((closer, *starts), discard)) != closer
