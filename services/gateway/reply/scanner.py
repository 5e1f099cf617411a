"""Reads text that arrives in pieces as if it were all there.

A method that may need more text is a generator, which yields until that has come. So a parser that
is built from these cannot depend on where the pieces were cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Steps = Generator[None, None, _Result]


class Scanner:
    def __init__(self) -> None:
        self.held = ""  # what has come and has not been taken
        self.at = 0  # how much of that has been read
        self.taken = 0
        self.ended = False

    def take(self) -> str:
        """Removes what has been read."""
        text, self.held = self.held[: self.at], self.held[self.at :]
        self.taken += self.at
        self.at = 0
        return text

    def skip_space(self) -> Steps[None]:
        while True:
            self.at = len(self.held) - len(self.held[self.at :].lstrip())
            if self.at < len(self.held) or self.ended:
                return
            yield

    def accept(self, *words: str) -> Steps[str]:
        """Reads any space and one of `words`, which is returned. Or reads nothing."""
        start = self.at
        yield from self.skip_space()
        while True:
            rest = self.held[self.at :]
            if word := next(filter(rest.startswith, words), ""):
                self.at += len(word)
                return word
            if self.ended or not any(word.startswith(rest) for word in words):
                self.at = start
                return ""
            yield

    def pass_until(self, marker: str | None, send: Callable[[str], None]) -> Steps[bool]:
        """Sends all before `marker` and the space that leads to it. False if it never comes."""
        send(self.take())
        while True:
            found = -1 if marker is None else self.held.find(marker)
            if found >= 0:
                self.at = len(self.held[:found].rstrip())
            elif marker is None or self.ended:
                self.at = len(self.held)
            else:
                begun = (n for n in range(len(marker), 0, -1) if self.held.endswith(marker[:n]))
                self.at = len(self.held[: len(self.held) - next(begun, 0)].rstrip())
            send(self.take())
            if found >= 0 or self.ended:
                return found >= 0
            yield

    def characters_left(self) -> Steps[bool]:
        while self.at == len(self.held) and not self.ended:
            yield
        return self.at < len(self.held)


class ObjectEnd:
    """Finds where a JSON object closes, without judging what is in it."""

    def __init__(self) -> None:
        self.reached = False
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, scanner: Scanner) -> None:
        """Reads what has come, up to the closing brace."""
        for character in scanner.held[scanner.at :]:
            scanner.at += 1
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
