"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text on, less the end of it that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched = False
        self.held = ""
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}

    def push(self, piece: str, *, may_stop: bool) -> str:
        """The text that is now safe to send. Without `may_stop`, a stop string is plain text."""
        if not self._stops:
            return piece
        text = self.held + piece
        if may_stop and (start := self._match(text)) is not None:
            self.matched, self.held = True, ""
            return text[:start]
        safe = self._safe_length(text)
        self.held = text[safe:]
        return text[:safe]

    def _match(self, text: str) -> int | None:
        # A stop that lies wholly within the held text was met earlier, and passed over.
        starts = (text.find(stop, max(0, len(self.held) - len(stop) + 1)) for stop in self._stops)
        return min((start for start in starts if start >= 0), default=None)

    def _safe_length(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                if any(stop != tail and stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
