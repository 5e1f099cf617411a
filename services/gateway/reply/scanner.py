"""Reads text that arrives in pieces as if it were all there.

A method that may need more text is a generator, which yields until that has come. So a parser that
is built from these cannot depend on where the pieces were cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]


class Scanner:
    """A cursor over a buffer of text, to which the owner appends."""

    def __init__(self) -> None:
        self.buffer = ""  # the text that has arrived and has not been taken
        self.position = 0  # how much of the buffer has been read
        self.consumed = 0
        self.ended = False

    def take(self) -> str:
        """Removes the text that has been read from the buffer, and returns it."""
        text, self.buffer = self.buffer[: self.position], self.buffer[self.position :]
        self.consumed += self.position
        self.position = 0
        return text

    def skip_space(self) -> Steps[None]:
        while True:
            self.position = len(self.buffer) - len(self.buffer[self.position :].lstrip())
            if self.position < len(self.buffer) or self.ended:
                return
            yield

    def accept(self, *words: str) -> Steps[str]:
        """Reads whitespace and one of `words`, and returns that word. Else reads nothing."""
        start = self.position
        yield from self.skip_space()
        while True:
            rest = self.buffer[self.position :]
            if word := next(filter(rest.startswith, words), ""):
                self.position += len(word)
                return word
            if self.ended or not any(word.startswith(rest) for word in words):
                self.position = start
                return ""
            yield

    def pass_until(self, marker: str | None, send: Callable[[str], None]) -> Steps[bool]:
        """Passes the text before `marker` to `send`, less its trailing whitespace.

        Returns False if the text ends without the marker.
        """
        send(self.take())
        while True:
            found = -1 if marker is None else self.buffer.find(marker)
            if found >= 0:
                self.position = len(self.buffer[:found].rstrip())
            elif marker is None or self.ended:
                self.position = len(self.buffer)
            else:
                begun = (n for n in range(len(marker), 0, -1) if self.buffer.endswith(marker[:n]))
                self.position = len(self.buffer[: len(self.buffer) - next(begun, 0)].rstrip())
            send(self.take())
            if found >= 0 or self.ended:
                return found >= 0
            yield

    def characters_left(self) -> Steps[bool]:
        """Waits for unread text. False if the text has ended without any."""
        while self.position == len(self.buffer) and not self.ended:
            yield
        return self.position < len(self.buffer)


class ObjectEnd:
    """Finds the closing brace of a JSON object, without validating its content."""

    def __init__(self) -> None:
        self.reached = False
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, scanner: Scanner) -> None:
        """Advances the scanner to the end of its buffer, or to just past the closing brace."""
        for character in scanner.buffer[scanner.position :]:
            scanner.position += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.reached = True
                    return
