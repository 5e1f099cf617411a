"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text on, less the end of it that may turn out to begin a stop string.

    With `include`, the text ends after the stop string, so nothing has to wait.
    """

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self.matched: str | None = None
        self._tail = ""  # it may begin a stop string
        self._stops = stops
        self._include = include
        self._first_characters = {stop[0] for stop in stops}

    @property
    def held(self) -> str:
        return "" if self._include else self._tail

    def push(self, piece: str, *, may_stop: bool) -> str:
        """The text that is now safe to send. Without `may_stop`, a stop string is plain text."""
        if not self._stops:
            return piece
        text, old = self._tail + piece, len(self._tail)
        if may_stop and (match := self._match(text)):
            start, stop = match
            self.matched, self._tail = stop, ""
            return text[old : start + len(stop)] if self._include else text[:start]
        safe = self._safe_length(text)
        self._tail = text[safe:]
        return piece if self._include else text[:safe]

    def _match(self, text: str) -> tuple[int, str] | None:
        # A stop that lies wholly within the tail was met earlier, and passed over.
        old = len(self._tail)
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        return min((match for match in found if match[0] >= 0), default=None)

    def _safe_length(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                if any(stop != tail and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
