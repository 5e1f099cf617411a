"""Reads calls by their format's layouts, and decides when a client may see one."""

import functools
import re
from dataclasses import dataclass, field

from baton.services.gateway.reply.blocks import Block, BlockWriter
from baton.services.gateway.reply.calls.literals import LiteralReader, parse_arguments
from baton.services.gateway.reply.calls.tags import TagReader
from baton.services.gateway.reply.config import ParserConfig
from baton.services.gateway.reply.formats.base import JSON, Layout, Tags
from baton.services.gateway.reply.scanner import MismatchError, Scanner, Steps, discard

# A stream cannot take a call back, and some clients repair a fragment and run it. So without a
# grammar, a call is held until it has parsed, unless its arguments grow longer than this.
HELD_CHARACTERS = 512

_MAX_NAME_CHARACTERS = 300
_ID = re.compile(r"[\w-]*")
_LONGEST_TOKEN = 32  # a call that fails this near to where the reply was cut off was not broken
_OBJECT_KEYS = ("name", "arguments", "id", "type")


@functools.cache
def _name_characters(next_character: str) -> re.Pattern[str]:
    return re.compile(rf'[^][<>({{"\n{re.escape(next_character)}]*')


@dataclass
class Call:
    """A call that is being read."""

    name: str = ""
    pieces: list[str] = field(default_factory=list)  # its arguments as JSON, without the last brace
    length: int = 0
    block: Block | None = None  # set once it is in the reply


class CallReader:
    """Reads calls from `scanner`, and adds them to the reply if it has a `writer`."""

    def __init__(self, config: ParserConfig, scanner: Scanner, writer: BlockWriter | None) -> None:
        self.is_cut_off = False  # True if the reply has ended at its limit of tokens
        self._config, self._scanner, self._writer = config, scanner, writer
        self._held_characters = 0 if config.enforced else HELD_CHARACTERS
        self._call = Call()
        self._has_delivered = False

    def read(self, trigger: str) -> Steps[tuple[list[Call], str]]:
        """Reads the calls that `trigger`, which has just been read, begins.

        An empty one stands for the layouts that have none. Returns the calls, and the text that
        was read after them and is no call.
        """
        scanner, tool_format = self._scanner, self._config.tool_format
        furthest, calls = scanner.offset, list[Call]()
        start = self._text_start = furthest - len(trigger)
        for layout in tool_format.layouts if tool_format else ():
            if layout.trigger == trigger:
                scanner.seek(start)
                self._call = Call()
                try:
                    yield from self._calls(layout, calls)
                    return calls, ""
                except MismatchError:
                    if calls or self._call.block:
                        rest = yield from self._give_up(self._text_start)
                        return calls, rest.lstrip() if calls else rest
                    furthest = max(furthest, scanner.offset)
        scanner.seek(furthest)
        return [], scanner.since(start)

    def read_arguments(self, name: str, start: int) -> Steps[str]:
        """Reads a call of `name` in JSON. If it is none, returns the text from offset `start`."""
        self._call = Call(name)
        try:
            yield from LiteralReader(self._scanner, JSON, self._write).arguments()
            self._finish()
        except MismatchError:
            return (yield from self._give_up(start))
        return ""

    def deliver(self, call: Call) -> None:
        """Adds a call that has parsed to the reply, or its last brace if the rest is there."""
        self._open(call)
        if call.block and self._writer:
            self._writer.append("}")
            self._has_delivered = call.block.complete = True

    def _calls(self, layout: Layout, calls: list[Call]) -> Steps[None]:
        scanner = self._scanner
        yield from scanner.expect(layout.opening_words)
        while True:
            yield from self._one_call(layout)
            self._finish()
            calls.append(self._call)
            yield from self._skip(layout.tail)
            self._call, self._text_start = Call(), scanner.offset
            if not layout.is_list or (yield from self._skip(layout.closing_words)):
                return
            yield from self._skip(layout.separator_words)
            if (yield from self._skip(layout.closing_words)) or (yield from scanner.at_end()):
                return

    def _one_call(self, layout: Layout) -> Steps[None]:
        """Reads a call up to the end of its arguments."""
        scanner, call, words = self._scanner, self._call, layout.head
        for index, word in enumerate(words):
            if word == "{name}":
                yield from scanner.skip_space()
                characters = _name_characters(words[index + 1][0])
                call.name = (yield from scanner.read(characters, _MAX_NAME_CHARACTERS)).rstrip()
                self._check_name(layout)
            elif word == "{id}":
                yield from scanner.read(_ID, _MAX_NAME_CHARACTERS)
            elif word == "{object}":
                yield from self._object(layout)
            elif word != "{arguments}":
                yield from scanner.expect([word])
            elif isinstance(layout.syntax, Tags):
                config = self._config
                assert config.tool_format is not None
                schema, starts = config.tools.get(call.name, {}), config.tool_format.call_starts
                yield from TagReader(
                    scanner,
                    layout.syntax,
                    self._write,
                    schema,
                    layout.tail,
                    starts,
                    config.enforced,
                ).arguments()
            else:
                yield from LiteralReader(scanner, layout.syntax, self._write).arguments()

    def _object(self, layout: Layout) -> Steps[None]:
        """Reads `{"name": …, "arguments": {…}}`, with its keys in any order."""
        scanner, seen = self._scanner, set()
        others = LiteralReader(scanner, JSON, discard)
        yield from scanner.expect(["{"])
        while True:
            key = yield from others.string()
            key = "arguments" if key == "parameters" else key
            if key in seen or (layout.is_bare and key not in _OBJECT_KEYS):
                raise MismatchError
            seen.add(key)
            yield from scanner.expect([":"])
            if key == "name":
                self._call.name = yield from others.string()
                self._check_name(layout)
            elif key == "arguments":
                yield from LiteralReader(scanner, JSON, self._write).arguments()
            else:
                yield from others.value()
            if not (yield from scanner.accept(",")):
                break
        # After long arguments, models tend to forget that a second brace is open.
        if not (self._call.block and (yield from scanner.peek(*layout.tail[:1]))):
            yield from scanner.expect(["}"])
        if "arguments" not in seen:
            self._write("{")

    def _check_name(self, layout: Layout) -> None:
        """Gives up early on a call without a marker, since that may be a long answer.

        Any other is read to its end, lest a call that its strings spell be taken for a real one.
        """
        if layout.is_bare and self._call.name not in self._config.tools:
            raise MismatchError

    def _skip(self, words: tuple[str, ...]) -> Steps[bool]:
        """Reads those of the closing `words` that are there. False if none is."""
        found = False
        for word in words:
            found |= yield from self._scanner.accept_or_end(word)
        return found

    def _write(self, text: str) -> None:
        call = self._call
        call.pieces.append(text)
        if call.block and self._writer:
            if text:
                self._writer.append(text)
        else:
            call.length += len(text)
            if call.length > self._held_characters and call.name in self._config.tools:
                self._open(call)

    def _open(self, call: Call) -> None:
        is_allowed = self._config.parallel_calls or not self._has_delivered
        if self._writer and is_allowed and not call.block:
            call.block = self._writer.open_call(call.name)
            self._writer.append("".join(call.pieces))

    def _finish(self) -> None:
        call = self._call
        if call.name not in self._config.tools:
            raise MismatchError
        if parse_arguments("".join(call.pieces) + "}") is None:  # such as for the number 1e999
            raise MismatchError
        self.deliver(call)

    def _give_up(self, start: int) -> Steps[str]:
        """Ends a call that does not parse, and returns the text from `start` that replaces it."""
        scanner = self._scanner
        if self._call.block and self._writer:
            left = len((yield from scanner.ahead(_LONGEST_TOKEN)))
            if left < _LONGEST_TOKEN and (self.is_cut_off or self._config.enforced):
                scanner.seek(scanner.offset + left)
                return ""  # a call that is cut off while it streams stays a call, as at OpenAI
            self._writer.retract_call()
        return scanner.since(start)
