"""A moving average of tokens a second."""

_FADE = 0.9


class Rate:
    """Weighs measurements by their size, so that the overhead of small ones hardly shows."""

    def __init__(self) -> None:
        self._tokens = self._seconds = 0.0

    def add(self, tokens: int, seconds: float) -> None:
        self._tokens = self._tokens * _FADE + tokens
        self._seconds = self._seconds * _FADE + seconds

    @property
    def value(self) -> float:
        """Tokens a second, or 0 before the first measurement."""
        return self._tokens / self._seconds if self._seconds else 0
