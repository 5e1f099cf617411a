"""Which workers a gateway has used lately. No job's cost here grows with the fleet."""

RECENT_JOBS = 16  # for each worker: over about this many jobs, stored tokens count as recent
_FORGOTTEN_TOKENS = 0.01


class Recent:
    def __init__(self) -> None:
        # All fade at every job, so they are kept divided by what is left of the first.
        self._tokens: dict[str, float] = {}
        self._left = 1.0
        self._turns: dict[str, int] = {}
        self._turn = 0

    def tokens(self, worker: str) -> float:
        """Those that it has stored."""
        return self._tokens.get(worker, 0) * self._left

    def turn(self, worker: str) -> int:
        """Lowest for the one that has waited longest for a job."""
        return self._turns.get(worker, 0)

    def note(self, worker: str, source: str, stored_tokens: int) -> None:
        self._left *= 1 - 1 / (RECENT_JOBS * max(len(self._tokens), 1))
        if self._left < 0.5:
            faded = {name: self.tokens(name) for name in self._tokens}
            self._tokens = {name: n for name, n in faded.items() if n > _FORGOTTEN_TOKENS}
            self._turns, self._left = {name: self._turns[name] for name in self._tokens}, 1.0
        self._tokens.setdefault(worker, 1 / self._left)
        self._tokens[source] = self._tokens.get(source, 0) + stored_tokens / self._left
        for name in (worker, source):
            self._turns[name] = self._turn = self._turn + 1
