"""What routing remembers of a request, from one job to the next."""

from collections import Counter
from dataclasses import dataclass, field

from baton.services.router.member import Member
from baton.services.router.policy import Route

# A request that crashes whoever computes it costs this many workers at most. Fewer would fail a
# request whose source and decode worker die together, and more could end a fleet of 2 + 2.
MAX_WORKERS_AT_RISK = 3


@dataclass
class Admission:
    """Shared by the generations of one request: its prompts, or the steps of its beam search."""

    granted: bool = False  # only the first of them can be refused
    answered: bool = False  # one of them has a token, so a late refusal would waste its work
    weights: str = ""  # the identity of those that compute it, once a worker has named one
    computing: Counter[Member] = field(default_factory=Counter)  # its jobs, by who works on them
    lost_by: set[str] = field(default_factory=set)
    suspects: set[str] = field(default_factory=set)  # all that were computing a job when it failed
    replacement: str | None = None  # takes every lost choice, for as long as it lasts

    def claim_weights(self, weights: str) -> bool:
        """Binds the request to a worker's weights. False if that would mix two in one answer."""
        if not (self.answered or any(self.computing.values())):
            self.weights = ""
        self.weights = self.weights or weights
        return weights in ("", self.weights)

    @property
    def at_risk(self) -> set[str]:
        """The workers that it may have crashed or yet may, less those that are leaving anyway."""
        busy = (each.id for each, jobs in self.computing.items() if jobs and not each.draining)
        return self.suspects.union(busy)


@dataclass
class History:
    """Of one generation, whichever of its choices it happened to."""

    request: Admission
    admitted: bool = False  # it is seen through, however long the queues are
    fingerprint: str | None = None  # of the worker that gave its first token


@dataclass(frozen=True)
class Attempts:
    """Those that came before one job."""

    losses: int = 0
    refused_by: tuple[Route, ...] = ()
