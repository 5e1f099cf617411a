"""Tracks which workers a gateway has used lately, at a constant amortised cost for each job."""

RECENT_JOBS = 16  # for each worker: over about this many jobs, stored tokens count as recent
_FORGOTTEN_TOKENS = 0.01


class RecentUse:
    def __init__(self) -> None:
        # Every count decays at every job. To avoid touching them all, they are kept divided by
        # `_scale`, and only that decays.
        self._tokens: dict[str, float] = {}
        self._scale = 1.0
        self._last_used: dict[str, int] = {}
        self._uses = 0

    def tokens(self, worker: str) -> float:
        """The decayed count of tokens that `worker` has stored."""
        return self._tokens.get(worker, 0) * self._scale

    def last_used(self, worker: str) -> int:
        """A number that is lowest for the worker that has waited longest for a job."""
        return self._last_used.get(worker, 0)

    def note(self, worker: str, source: str, stored_tokens: int) -> None:
        self._scale *= 1 - 1 / (RECENT_JOBS * max(len(self._tokens), 1))
        if self._scale < 0.5:
            faded = {name: self.tokens(name) for name in self._tokens}
            self._tokens = {name: n for name, n in faded.items() if n > _FORGOTTEN_TOKENS}
            self._last_used, self._scale = (
                {name: self._last_used[name] for name in self._tokens},
                1.0,
            )
        self._tokens.setdefault(worker, 1 / self._scale)
        self._tokens[source] = self._tokens.get(source, 0) + stored_tokens / self._scale
        for name in (worker, source):
            self._last_used[name] = self._uses = self._uses + 1
