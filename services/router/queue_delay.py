"""Estimates how long a new job would wait at a worker for its first token."""

from collections import Counter
from collections.abc import Hashable

# A burst is admitted until its oldest job has waited this share of the limit. Before that, the rate
# at which jobs start is not known.
BURST_SHARE = 0.25
MIN_WINDOW = 16


class QueueDelay:
    """This gateway's jobs at one worker that have no token yet, and how fast they get one.

    By Little's law, the wait is their number times the time per start. Other gateways' jobs need no
    counting, because they lengthen that time.
    """

    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[float, int]] = {}  # arrival time and priority
        self._by_priority: Counter[int] = Counter()
        # Decaying sums, up to the time `_counted`: the seconds in which some job waited, and the
        # jobs that started in them.
        self._seconds = self._starts = self._counted = 0.0

    def add(self, job: Hashable, priority: int, now: float) -> None:
        if not self._waiting:
            self._counted = now
        self._waiting[job] = now, priority
        self._by_priority[priority] += 1

    def remove(self, job: Hashable, now: float) -> None:
        self._by_priority[self._waiting.pop(job)[1]] -= 1
        self._seconds += now - self._counted
        self._counted = now

    def note_start(self, sequences: int) -> None:
        """Counts a job's first token. `sequences` is how many this gateway has at the worker."""
        # The averaging window spans a whole batch, because jobs that start together end together.
        kept = 1 - 1 / max(sequences, MIN_WINDOW)
        self._seconds, self._starts = kept * self._seconds, kept * self._starts + 1

    def exceeds(self, limit: float, priority: int, now: float) -> bool:
        """True if a new job of this priority would wait for more than `limit` seconds."""
        if not self._waiting or now - next(iter(self._waiting.values()))[0] < BURST_SHARE * limit:
            return False
        ahead = sum(count for level, count in self._by_priority.items() if level <= priority)
        return ahead * (self._seconds + now - self._counted) > limit * max(self._starts, 1)
