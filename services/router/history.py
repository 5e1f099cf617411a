"""What routing remembers of a request, from one job to the next."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from baton.services.router.policy import Route
from baton.services.router.worker_view import WorkerView

# A request that crashes whoever computes it costs this many workers at most. Fewer would fail a
# request whose source and decode worker die together, and more could end a fleet of 2 + 2.
MAX_WORKERS_AT_RISK = 3


@dataclass
class Admission:
    """Routing state shared by all generations of a request: its prompts, or its beam steps."""

    granted: bool = False  # True once one generation is routed; later ones are not refused for load
    answered: bool = False  # True once one has a token, whose work a late refusal would waste
    # True if it continues an earlier request's answer. It is admitted like a new one even so,
    # because a client can resume one stream any number of times.
    resumes: bool = False
    weights: str = ""  # the identity of the weights that serve it, once a worker has named one
    # The number of its jobs at each worker.
    computing: Counter[WorkerView] = field(default_factory=Counter)
    lost_by: set[str] = field(default_factory=set)
    # All workers that were computing one of its jobs when that failed.
    suspects: set[str] = field(default_factory=set)
    replacement: str | None = None  # the worker that takes all lost choices, while it lives
    # Set by the first choice that ends. Marks it and its prompt, for an owner and some seconds.
    mark: Callable[[str, float], None] | None = None

    @property
    def bound_weights(self) -> str:
        """The weights that its next job needs, so that no answer mixes two. Else empty."""
        has_begun = self.answered or self.resumes or any(self.computing.values())
        return self.weights if has_begun else ""

    @property
    def at_risk(self) -> set[str]:
        """The workers that the request may have crashed or still could, except draining ones."""
        busy = (each.id for each, jobs in self.computing.items() if jobs and not each.draining)
        return self.suspects.union(busy)


@dataclass(frozen=True)
class Unfinished:
    """The choices of a prompt that a resumed stream lacks. They have the same output so far."""

    choices: tuple[int, ...]
    output: tuple[int, ...] = ()


@dataclass
class History:
    """Routing state of one generation, shared by its choices."""

    request: Admission
    admitted: bool = False  # True if it may no longer be refused, however long the queues are
    fingerprint: str | None = None  # the KV fingerprint of the worker that gave its first token


@dataclass(frozen=True)
class Attempts:
    """The failed attempts that came before a job."""

    losses: int = 0
    refused_by: tuple[Route, ...] = ()
    is_kept: bool = False  # True if a pause has kept it, to go on with whatever weights follow
