"""Reads text that arrives in pieces as if it were all there.

A method that may need more text is a generator, which yields until that has come. So a parser that
is built from these cannot depend on where the pieces were cut. No method copies or searches text
that lies behind the cursor, which keeps the cost of a piece independent of the reply's length.
"""

import functools
import re
import sys
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]
Send = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")


class MismatchError(Exception):
    """The text at the cursor is not what the syntax requires there."""


def discard(text: str) -> None:
    """A `Send` for text that is not wanted."""


@functools.cache
def _patterns(words: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns whose group 1 is one of `words`: for a text that goes on, and one that has ended.

    Both also match at the end, and the first matches an end that more text could make a word.
    """
    whole = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    begun = "|".join({re.escape(word[:end]) for word in words for end in range(len(word))})
    return re.compile(rf"(?:{begun})\Z|({whole})"), re.compile(rf"({whole})|\Z")


class Scanner:
    """A cursor over a growing text."""

    def __init__(self) -> None:
        self.ended = False
        self._buffer = ""
        self._position = 0  # the cursor, within the buffer
        self._past: list[str] = []  # the text before the buffer
        self._past_length = 0

    def feed(self, piece: str) -> None:
        if position := self._position:
            self._past.append(self._buffer[:position])
            self._past_length += position
        self._buffer, self._position = self._buffer[position:] + piece, 0

    @property
    def offset(self) -> int:
        """Number of characters before the cursor."""
        return self._past_length + self._position

    def seek(self, offset: int) -> None:
        """Moves the cursor to an offset at which it has been."""
        parts = [self._buffer]
        while offset < self._past_length:
            parts.append(self._past.pop())
            self._past_length -= len(parts[-1])
        self._buffer, self._position = "".join(reversed(parts)), offset - self._past_length

    def since(self, offset: int) -> str:
        """The text from `offset` to the cursor."""
        end = self.offset
        self.seek(offset)
        start = self._position
        self.seek(end)
        return self._buffer[start : self._position]

    def ahead(self, length: int) -> Steps[str]:
        """The next `length` characters, or fewer if the text ends. It reads nothing."""
        while len(self._buffer) - self._position < length and not self.ended:
            yield
        return self._buffer[self._position : self._position + length]

    def read(self, characters: re.Pattern[str], limit: int = sys.maxsize // 2) -> Steps[str]:
        """Reads up to `limit` characters. The pattern must have the form `[…]*`."""
        parts = []
        while True:
            match = characters.match(self._buffer, self._position, self._position + limit)
            assert match is not None
            parts.append(match[0])
            self._position, limit = match.end(), limit - len(match[0])
            if self._position < len(self._buffer) or self.ended:
                return "".join(parts)
            yield

    def skip_space(self) -> Steps[str]:
        return self.read(_SPACE)

    def at_end(self) -> Steps[bool]:
        """True if only whitespace is left, which it then reads."""
        start = self.offset
        yield from self.skip_space()
        if self._position == len(self._buffer):
            return True
        self.seek(start)
        return False

    def accept_here(self, *words: str) -> Steps[str]:
        """Reads the longest of `words` that is at the cursor, and returns it, or else ""."""
        patterns = _patterns(words)
        while match := patterns[self.ended].match(self._buffer, self._position):
            if match[1] or self.ended:
                self._position = match.end()
                return match[1] or ""
            yield
        return ""

    def accept(self, *words: str) -> Steps[str]:
        """Reads whitespace and one of `words`, and returns that word. Else reads nothing."""
        start = self.offset
        yield from self.skip_space()
        if not (word := (yield from self.accept_here(*words))):
            self.seek(start)
        return word

    def accept_or_end(self, word: str) -> Steps[bool]:
        """Like `accept`, but the text may also end before `word` or inside it."""
        start = self.offset
        yield from self.skip_space()
        if (yield from self.accept_here(word)):
            return True
        rest = self._buffer[self._position : self._position + len(word)]
        if self.ended and word.startswith(rest):
            self._position = len(self._buffer)
            return True
        self.seek(start)
        return False

    def peek(self, *words: str) -> Steps[str]:
        """What `accept` would return. It reads nothing."""
        start = self.offset
        word = yield from self.accept(*words)
        self.seek(start)
        return word

    def expect(self, words: Iterable[str]) -> Steps[None]:
        """Reads all of `words` in order, with any whitespace before each."""
        for word in words:
            if not (yield from self.accept(word)):
                raise MismatchError

    def pass_until(self, words: tuple[str, ...], send: Send) -> Steps[str]:
        """Sends the text before the next of `words`, and reads and returns that word.

        Returns "" if the text ends without one.
        """
        patterns = _patterns(words)
        while not (word := self._pass(patterns[self.ended], send)) and not self.ended:
            yield
        return word

    def pass_to_closer(self, words: tuple[str, ...], send: Send) -> Steps[str]:
        """Like `pass_until`, but a word must come. One that the text cuts short is not sent."""
        pattern = _patterns(words)[False]
        while not (word := self._pass(pattern, send)):
            if self.ended:
                raise MismatchError
            yield
        return word

    def _pass(self, pattern: re.Pattern[str], send: Send) -> str:
        match = pattern.search(self._buffer, self._position)
        assert match is not None
        if (start := match.start()) > self._position:
            send(self._buffer[self._position : start])
        self._position = match.end() if (word := match[1]) else start
        return word or ""
