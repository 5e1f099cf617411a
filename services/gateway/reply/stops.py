"""Finds stop strings in text that arrives in pieces."""

import re
from collections.abc import Mapping, Sequence

# No decoded text and no request has a lone surrogate, so one can stand in for a special token.
_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A request's stop strings, which may spell special tokens that the text leaves out.

    The matcher gets a placeholder character for such a token, and `visible` removes it again.
    """

    def __init__(self, stops: Sequence[str], skipped: Mapping[int, str]) -> None:
        joined = "\ud800".join(stops)
        spelt = {text: token for token, text in skipped.items() if text in joined} if stops else {}
        placeholders = dict(zip(spelt, map(chr, _SURROGATES), strict=False))
        self.placeholders = {spelt[text]: character for text, character in placeholders.items()}
        # Each string to match, with the stop string that it stands for. The model may also spell a
        # special token in ordinary tokens, so the stop strings stay as they are too.
        self.patterns = {stop: stop for stop in stops}
        if placeholders:
            longest_first = "|".join(map(re.escape, sorted(placeholders, key=len, reverse=True)))
            for stop in stops:
                self.patterns[re.sub(longest_first, lambda match: placeholders[match[0]], stop)] = (
                    stop
                )
        self._removal = dict.fromkeys(map(ord, placeholders.values()))

    def visible(self, text: str) -> str:
        return text.translate(self._removal) if self._removal else text


class StopMatcher:
    """Passes text through, but holds back an end that may be the start of a stop string.

    With `include` the text ends after the stop string, so nothing is held back.
    """

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self.matched: str | None = None
        self._tail = ""  # the end of the text that may begin a stop string
        self._stops = stops
        self._include = include
        self._first_characters = {stop[0] for stop in stops}

    @property
    def held(self) -> str:
        return "" if self._include else self._tail

    def push(self, piece: str, *, may_stop: bool) -> str:
        """Returns the text that is now safe to send. Without `may_stop`, stops are ignored."""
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
