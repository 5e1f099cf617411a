"""What happened to one request, for logs, metrics and spans."""

from dataclasses import dataclass, field

from baton.proto.control import Stage
from baton.services.router.policy import Route


@dataclass
class Trace:
    route: Route | None = None  # the route that gave the first token, or the last one tried
    # Ids of all workers that were given work, in order.
    workers: list[str] = field(default_factory=list)
    routing_seconds: float = 0
    stages: dict[Stage, float] = field(default_factory=dict)  # seconds, of choice 0
    failovers: int = 0  # jobs that were lost and continued
    migrations: int = 0  # choices that left a draining worker with their KV

    def note_workers(self, route: Route) -> None:
        for name in (route.source, route.worker):
            if name is not None and name not in self.workers:
                self.workers.append(name)

    def add(self, part: "Trace") -> None:
        """Counts in one of several jobs that a request runs in turn. The route is the first's."""
        self.route = self.route or part.route
        self.workers += [name for name in part.workers if name not in self.workers]
        self.routing_seconds += part.routing_seconds
        self.add_stages(part.stages)
        self.failovers += part.failovers
        self.migrations += part.migrations

    def add_stages(self, stages: dict[Stage, float]) -> None:
        for stage, seconds in stages.items():
            self.stages[stage] = self.stages.get(stage, 0) + seconds
