"""What routing remembers of a request, from one job to the next."""

from dataclasses import dataclass, field

from baton.services.router.policy import Route

# A prompt that crashes whoever computes it costs this many workers at most. Fewer would fail a
# request whose source and decode worker die together, and more could end a fleet of 2 + 2.
MAX_WORKERS_AT_RISK = 3


@dataclass
class Admission:
    """Shared by the generations of one request, of which only the first can be refused."""

    granted: bool = False


@dataclass
class History:
    """Of one generation, whichever of its choices it happened to."""

    admitted: bool = False  # it is seen through, however long the queues are
    fingerprint: str | None = None  # of the weights that gave its first token
    lost_by: set[str] = field(default_factory=set)
    suspects: set[str] = field(default_factory=set)  # all that were computing a job when it failed
    replacement: str | None = None  # takes every lost choice, for as long as it lasts


@dataclass(frozen=True)
class Attempts:
    """Those that came before one job."""

    losses: int = 0
    refused_by: tuple[Route, ...] = ()
