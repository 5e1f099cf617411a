"""Token ids to text, one token at a time."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

REPLACEMENT = "\ufffd"  # what bytes that make no character decode to

_CONTEXT_TOKENS = 16
# Each step decodes all pending tokens again, so bytes that never become text must not pile up.
_MAX_PENDING_TOKENS = 64


class Detokenizer:
    """Decodes the tokens that follow `prompt`, holding back only an unfinished character."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), skipped: Container[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._restart(prompt)

    def push(self, token: int) -> str:
        """Adds a token, and returns the text that it completes."""
        if token in self._skipped:
            return ""
        self._pending.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, one bad byte spoils the bytes before it, which are already out.
            # The stream then raises, and has no exception class of its own.
            return self.flush()
        if text is None:
            return self.flush() if len(self._pending) >= _MAX_PENDING_TOKENS else ""
        self._pending.clear()
        return text

    def flush(self) -> str:
        """Returns the text that was held back. Bytes that make no character become U+FFFD."""
        pending = self._pending
        self._restart(pending)
        return str(self._tokenizer.decode(pending, skip_special_tokens=False))

    def _restart(self, before: Sequence[int]) -> None:
        self._pending: list[int] = []
        self._stream = DecodeStream(self._context(before))

    def _context(self, before: Sequence[int]) -> list[int]:
        """The shortest end of `before` that is whole text. It keeps the next leading space."""
        tokens = [token for token in before[-_CONTEXT_TOKENS:] if token not in self._skipped]
        for start in reversed(range(len(tokens))):
            text = self._tokenizer.decode(tokens[start:], skip_special_tokens=False)
            if text and not text.endswith(REPLACEMENT):
                return tokens[start:]
        return []
