"""The router's interface to a gateway: generation, readiness and commands to workers."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

from baton.proto.control import AdminCommand, AdminJob, Drain, Ended, Output, Role, SetRole, Status
from baton.proto.media import PromptMedia
from baton.proto.sampling import Adapter, SamplingParams, Task, missing_task
from baton.services.common.link import new_job_id
from baton.services.common.settings import ClusterSettings, Routing
from baton.services.common.worker_snapshot import WorkerSnapshot
from baton.services.directory import Directory
from baton.services.router.balance.forecast import Layout
from baton.services.router.balance.keeper import RoleKeeper
from baton.services.router.balance.traffic import Targets
from baton.services.router.dispatch import Dispatcher
from baton.services.router.election import WeightsElection
from baton.services.router.errors import NO_ADAPTERS, ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.generation import Generation
from baton.services.router.history import Admission, Unfinished
from baton.services.router.policy import Policy
from baton.services.router.weights.control import FleetWeights
from baton.services.router.worker_view import WorkerView

POLL_SECONDS = 0.5
COMMAND_SECONDS = 5.0
RESEND_SECONDS = 0.1


@dataclass(frozen=True)
class ModelLimits:
    max_model_len: int
    vocab_size: int
    shorter_contexts: tuple[int, ...] = ()  # the context lengths of other live workers
    # Those of any worker, also of one that is down: a request for its task may be tried again.
    tasks: tuple[str, ...] = ("generate", "embed")
    task_refusals: Mapping[str, str] = field(default_factory=dict)
    packs_inputs: bool = False
    features: frozenset[str] = frozenset()  # those that all live workers have

    def require(self, task: Task) -> None:
        if task not in self.tasks:
            raise ServingError("invalid", missing_task(task, self.tasks, self.task_refusals))

    def smallest_context(self, tokens: int) -> int:
        """The shortest context that holds `tokens`, or the longest if none does."""
        holding = [context for context in self.shorter_contexts if context >= tokens]
        return min(holding, default=self.max_model_len)


class Router:
    """Follows the directory and routes requests. An async context manager, for one event loop."""

    def __init__(
        self,
        cluster: ClusterSettings,
        *,
        config_digest: str,
        local_prefill_below: int | None,
        initial_workers: int,
        routing: Routing = "ttft",
        max_queue_seconds: float = 0,
        max_gap_seconds: float | None = None,
        min_prefill: int = 0,
        min_decode: int = 0,
        balance_for: Targets | None = None,
    ) -> None:
        self._directory = Directory(cluster.redis_url, cluster.namespace)
        self._fleet = Fleet(config_digest, cluster.peer_timeout, cluster.secret())
        self._election = WeightsElection(self._directory, config_digest)
        policy = Policy(routing, local_prefill_below)
        self._dispatcher = Dispatcher(
            self._fleet, self._directory, policy, max_queue_seconds, max_gap_seconds
        )
        self.weights = FleetWeights(self._fleet, self._election)
        self._fleet.on_weights = self._note_weights
        self._least: dict[Role, int] = {"prefill": min_prefill, "decode": min_decode}
        self._workers_needed = max(initial_workers, 1)
        self._has_had_workers = False
        self._keeper: RoleKeeper | None = None
        if balance_for:
            least = Layout(min_prefill, min_decode)
            self._keeper = RoleKeeper(
                cluster, config_digest, self._fleet, self.set_role, balance_for, least
            )
            self._dispatcher.traffic = self._keeper.traffic

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._follow_workers())]
        self._tasks += [asyncio.create_task(self._keeper.run())] if self._keeper else []
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self.weights.aclose()
        self._fleet.close()
        await self._directory.aclose()

    @property
    def ready(self) -> bool:
        """True once the initial workers have joined, and then while each role has its minimum."""
        self._note_initial_workers()
        roles = [worker.info.role for worker in self._fleet.live()]
        return len(roles) >= self._workers_needed and all(
            roles.count(role) + roles.count("both") >= least for role, least in self._least.items()
        )

    async def await_first_workers(self) -> None:
        """Waits briefly if no worker has joined yet: another gateway may be a poll ahead."""
        for _ in range(round(3 * POLL_SECONDS / RESEND_SECONDS)):
            if self._has_had_workers or self._fleet.live():
                self._has_had_workers = True
                return
            await asyncio.sleep(RESEND_SECONDS)

    def limits(self) -> ModelLimits:
        """The limits of the live worker with the longest context."""
        infos = [worker.info for worker in self._fleet.live()]
        if not infos:
            raise ServingError("unavailable", "no worker is available")
        longest = max(infos, key=lambda info: info.max_model_len)
        shorter = {info.max_model_len for info in infos} - {longest.max_model_len}
        tasks = (task for group in self._fleet.groups for task in group.workers[0].info.tasks)
        return ModelLimits(
            longest.max_model_len,
            longest.vocab_size,
            tuple(sorted(shorter)),
            tasks=tuple(dict.fromkeys(tasks)),
            task_refusals=longest.task_refusals,
            packs_inputs=longest.packs_inputs,
            features=frozenset(longest.features).intersection(*{info.features for info in infos}),
        )

    def workers(self) -> list[WorkerSnapshot]:
        return [worker.snapshot() for _, worker in sorted(self._fleet.workers.items())]

    def workers_for_load(self) -> int | None:
        """How many workers the present load needs. None unless roles are balanced."""
        return self._keeper.workers_needed if self._keeper else None

    def generate(
        self,
        prompt: list[int],
        params: SamplingParams,
        n: int,
        admission: Admission | None = None,
        media: PromptMedia | None = None,
        only: Unfinished | None = None,
    ) -> Generation:
        start = only or Unfinished(tuple(range(n)))
        return Generation(self._dispatcher, prompt, params, start, admission or Admission(), media)

    async def drain(self, worker_id: str) -> None:
        """Returns when the worker has begun to drain. Raises KeyError for an unknown id."""
        await self._command(
            worker_id, Drain(worker_id), lambda s: s.state in ("draining", "stopping")
        )

    async def set_role(self, worker_id: str, role: Role) -> None:
        """Returns when the worker has the role. Raises KeyError for an unknown id."""
        if self._fleet.workers[worker_id].info.role == "encode":
            raise ServingError(
                "invalid", "an encode worker has no text model, so it keeps its role"
            )
        await self._command(worker_id, SetRole(role, worker_id), lambda status: status.role == role)

    async def run_command(
        self, worker_id: str, command: AdminCommand, adapter: Adapter | None = None
    ) -> str:
        """Runs `command` on one worker and returns its reply. Raises KeyError for an unknown id."""
        link, job = self._fleet.workers[worker_id].link, new_job_id()
        replies: asyncio.Queue[Output | Ended] = asyncio.Queue()
        link.submit(AdminJob(job, command, adapter), replies.put_nowait)
        try:
            ended = await replies.get()  # the link ends the job if the worker dies or stalls
        finally:
            link.cancel(job)
        assert isinstance(ended, Ended)
        if ended.error:
            raise ServingError(
                "invalid" if ended.error == "invalid" else "unavailable", ended.message
            )
        return ended.message

    async def broadcast_command(
        self, command: AdminCommand, adapter: Adapter | None = None
    ) -> list[WorkerSnapshot]:
        """Runs `command` on every live worker that can. Waits for all, then raises any failure."""
        live = self._fleet.live()
        able = [worker for worker in live if adapter is None or worker.adapters is not None]
        if not live:
            raise ServingError("unavailable", "no worker is available")
        if not able:
            raise ServingError("invalid", NO_ADAPTERS)
        if command == "reset-prefix-cache":
            able += [worker for worker in self._fleet.encoders if worker.alive]
        commands = (self.run_command(worker.id, command, adapter) for worker in able)
        for result in await asyncio.gather(*commands, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        return [worker.snapshot() for worker in able]

    async def _command(
        self, worker_id: str, message: Drain | SetRole, is_done: Callable[[Status], bool]
    ) -> None:
        """Resends `message` until the worker's status shows that it has taken effect."""
        worker = self._fleet.workers[worker_id]
        for _ in range(round(COMMAND_SECONDS / RESEND_SECONDS)):
            if worker.status and is_done(worker.status):
                return
            if worker.gone or worker_id not in self._fleet.workers:
                break
            worker.link.command(message)
            await asyncio.sleep(RESEND_SECONDS)
        raise ServingError("unavailable", f"worker {worker_id} does not answer")

    async def _follow_workers(self) -> None:
        while True:
            if (listed := await self._directory.workers()) is not None:
                self._fleet.update(listed)
            await self._election.run(list(self._fleet.workers.values()))
            self._note_initial_workers()
            self.weights.catch_up()
            self.weights.spread_pause()
            self._dispatcher.parking.wake()
            await asyncio.sleep(POLL_SECONDS)

    def _note_weights(self, worker: WorkerView) -> None:
        self._election.note(worker, self._fleet.workers.values())
        self.weights.spread_pause()
        if worker.phase == "serving":
            self._dispatcher.parking.wake()

    def _note_initial_workers(self) -> None:
        if sum(worker.alive for worker in self._fleet.workers.values()) >= self._workers_needed:
            self._workers_needed = 1
