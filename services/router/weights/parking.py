"""Where requests wait while the workers that could serve them are paused, asleep or updating."""

import time
from collections.abc import Callable

PARK_SECONDS = 3600


class Parking:
    """Calls each retry, oldest first, whenever a worker may have opened."""

    def __init__(self) -> None:
        self._retries: dict[Callable[[], None], float] = {}  # with the time that it came

    def add(self, retry: Callable[[], None]) -> None:
        self._retries.setdefault(retry, time.monotonic())

    def remove(self, retry: Callable[[], None]) -> None:
        self._retries.pop(retry, None)

    def is_overdue(self, retry: Callable[[], None]) -> bool:
        now = time.monotonic()
        return now - self._retries.get(retry, now) > PARK_SECONDS

    def wake(self) -> None:
        for retry in list(self._retries):
            retry()
