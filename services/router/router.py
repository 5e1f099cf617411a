"""The router as a gateway sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from baton.proto.control import AdminJob, Chore, Drain, Ended, Output, Role, SetRole, Status
from baton.proto.sampling import Adapter, SamplingParams
from baton.services.common.link import new_job_id
from baton.services.common.settings import ClusterSettings, Routing
from baton.services.common.worker_snapshot import WorkerSnapshot
from baton.services.directory import Directory
from baton.services.router.dispatch import Dispatcher
from baton.services.router.election import WeightsElection
from baton.services.router.errors import NO_ADAPTERS, ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.generation import Generation
from baton.services.router.history import Admission
from baton.services.router.policy import Policy

POLL_SECONDS = 0.5
COMMAND_SECONDS = 5.0
RESEND_SECONDS = 0.1


@dataclass(frozen=True)
class ModelLimits:
    max_model_len: int
    vocab_size: int
    shorter_contexts: tuple[int, ...] = ()  # of other live workers

    def smallest_context(self, tokens: int) -> int:
        """Of those that hold so many tokens; failing that, the longest."""
        holding = [context for context in self.shorter_contexts if context >= tokens]
        return min(holding, default=self.max_model_len)


class Router:
    """An async context manager. Use it on one event loop."""

    def __init__(
        self,
        cluster: ClusterSettings,
        *,
        config_digest: str,
        local_prefill_below: int | None,
        initial_workers: int,
        routing: Routing = "ttft",
        max_queue_seconds: float = 0,
        min_prefill: int = 0,
        min_decode: int = 0,
    ) -> None:
        self._directory = Directory(cluster.redis_url, cluster.namespace)
        self._fleet = Fleet(config_digest, cluster.peer_timeout, cluster.secret())
        self._election = WeightsElection(self._directory, config_digest)
        policy = Policy(routing, local_prefill_below)
        self._dispatcher = Dispatcher(self._fleet, self._directory, policy, max_queue_seconds)
        self._least: dict[Role, int] = {"prefill": min_prefill, "decode": min_decode}
        self._workers_needed = max(initial_workers, 1)

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._follow_members())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._fleet.close()
        await self._directory.aclose()

    @property
    def ready(self) -> bool:
        """First when the initial workers have joined, and then while each role has its least."""
        self._note_initial_workers()
        roles = [member.info.role for member in self._fleet.live()]
        return len(roles) >= self._workers_needed and all(
            roles.count(role) + roles.count("both") >= least for role, least in self._least.items()
        )

    def limits(self) -> ModelLimits:
        """Those of the live worker with the longest context."""
        infos = [member.info for member in self._fleet.live()]
        if not infos:
            raise ServingError("unavailable", "no worker is available")
        longest = max(infos, key=lambda info: info.max_model_len)
        shorter = {info.max_model_len for info in infos} - {longest.max_model_len}
        return ModelLimits(longest.max_model_len, longest.vocab_size, tuple(sorted(shorter)))

    def workers(self) -> list[WorkerSnapshot]:
        return [member.view() for _, member in sorted(self._fleet.members.items())]

    def generate(
        self, prompt: list[int], params: SamplingParams, n: int, admission: Admission | None = None
    ) -> Generation:
        return Generation(self._dispatcher, prompt, params, n, admission or Admission())

    async def drain(self, worker_id: str) -> None:
        """Returns when the worker has begun to drain. Raises KeyError for an unknown id."""
        await self._command(
            worker_id, Drain(worker_id), lambda s: s.state in ("draining", "stopping")
        )

    async def set_role(self, worker_id: str, role: Role) -> None:
        """Returns when the worker has the role. Raises KeyError for an unknown id."""
        await self._command(worker_id, SetRole(role, worker_id), lambda status: status.role == role)

    async def operate(self, worker_id: str, chore: Chore, adapter: Adapter | None = None) -> str:
        """Returns the worker's message when it is done. Raises KeyError for an unknown id."""
        link, job = self._fleet.members[worker_id].link, new_job_id()
        replies: asyncio.Queue[Output | Ended] = asyncio.Queue()
        link.submit(AdminJob(job, chore, adapter), replies.put_nowait)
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

    async def operate_all(
        self, chore: Chore, adapter: Adapter | None = None
    ) -> list[WorkerSnapshot]:
        """At every live worker that can do it. Waits for them all, then raises any failure."""
        live = self._fleet.live()
        able = [member for member in live if adapter is None or member.adapters is not None]
        if not live:
            raise ServingError("unavailable", "no worker is available")
        if not able:
            raise ServingError("invalid", NO_ADAPTERS)
        chores = (self.operate(member.id, chore, adapter) for member in able)
        for result in await asyncio.gather(*chores, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
        return [member.view() for member in able]

    async def _command(
        self, worker_id: str, message: Drain | SetRole, is_done: Callable[[Status], bool]
    ) -> None:
        member = self._fleet.members[worker_id]
        for _ in range(round(COMMAND_SECONDS / RESEND_SECONDS)):
            if member.status and is_done(member.status):
                return
            if member.gone or worker_id not in self._fleet.members:
                break
            member.link.command(message)
            await asyncio.sleep(RESEND_SECONDS)
        raise ServingError("unavailable", f"worker {worker_id} does not answer")

    async def _follow_members(self) -> None:
        while True:
            if (listed := await self._directory.members()) is not None:
                self._fleet.update(listed)
            await self._election.run(list(self._fleet.members.values()))
            self._note_initial_workers()
            await asyncio.sleep(POLL_SECONDS)

    def _note_initial_workers(self) -> None:
        if len(self._fleet.live()) >= self._workers_needed:
            self._workers_needed = 1
