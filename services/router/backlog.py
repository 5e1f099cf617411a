"""How long a new job would wait for its first token, whatever it is that the worker is short of."""

from collections import Counter
from collections.abc import Hashable

# A burst is let in until its first job has waited this share of the limit and so shown the pace.
PATIENCE = 0.25
LEAST_MEMORY = 16


class Backlog:
    """One gateway's jobs at one worker that have no token yet, and the pace at which they get one.

    Their number times that pace is the wait, by Little's law. Other gateways' jobs need no
    counting, as they slow the pace.
    """

    def __init__(self) -> None:
        self._waiting: dict[Hashable, tuple[float, int]] = {}  # since when, and the priority
        self._by_priority: Counter[int] = Counter()
        # Fading sums: the time in which some job waited, up to `_counted`, and the starts in it.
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
        # The memory spans a whole batch, because jobs that start together also end together.
        kept = 1 - 1 / max(sequences, LEAST_MEMORY)
        self._seconds, self._starts = kept * self._seconds, kept * self._starts + 1

    def exceeds(self, limit: float, priority: int, now: float) -> bool:
        if not self._waiting or now - next(iter(self._waiting.values()))[0] < PATIENCE * limit:
            return False
        ahead = sum(count for level, count in self._by_priority.items() if level <= priority)
        return ahead * (self._seconds + now - self._counted) > limit * max(self._starts, 1)
