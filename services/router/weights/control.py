"""What a trainer asks of the whole fleet.

All state is in the workers, so each call of a trainer may reach another gateway.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import msgspec
from msgspec.structs import replace

from baton.proto import weights as ops
from baton.services.common.link import new_job_id
from baton.services.router.election import WeightsElection
from baton.services.router.errors import ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.weights.calls import call_each, required
from baton.services.router.weights.rollout import Rollout
from baton.services.router.worker_view import WorkerView

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Updated:
    weights: str
    workers: list[str]
    failed: dict[str, str]  # why each of the others does not serve the new weights


class FleetWeights:
    """Pauses a fleet, puts it to sleep and updates its weights. Its methods raise ServingError."""

    def __init__(self, fleet: Fleet, election: WeightsElection) -> None:
        self._fleet, self._election = fleet, election
        self._catching_up: asyncio.Task[None] | None = None
        self._tried: set[tuple[str, int]] = set()  # a worker's id and the stamp that it missed
        self._latest: ops.Pause | ops.Resume = ops.Resume(0)  # of those that workers have reported
        self._telling: set[WorkerView] = set()  # those that have yet to answer `spread_pause`

    @property
    def is_paused(self) -> bool:
        return any(each.weights and each.weights.is_paused for each in self._fleet.live())

    @property
    def is_asleep(self) -> bool:
        return any(each.weights and each.weights.is_asleep for each in self._fleet.live())

    @property
    def world_size(self) -> int:
        return sum(worker.info.tp * worker.info.pp for worker in self._workers())

    async def run(self, operation: ops.Operation) -> Mapping[WorkerView, list[str]]:
        """Runs an operation that is the same for every worker."""
        return required(await call_each(self._workers(), lambda _: operation))

    async def pause(self, mode: ops.PauseMode, clears_cache: bool) -> None:
        await self.run(ops.Pause(mode, clears_cache, _stamp_after(self._latest.stamp)))

    async def resume(self) -> None:
        await self.run(ops.Resume(_stamp_after(self._latest.stamp)))

    def spread_pause(self) -> None:
        """Passes the latest pause or resume on to workers that have missed it, as new ones have.

        Call it when a worker's `weights` change, so that it comes ahead of any job.
        """
        statuses = {each: each.weights for each in self._fleet.workers.values() if each.weights}
        for own in statuses.values():
            if (stamp := own.pause_stamp) > self._latest.stamp:
                # If the pause itself is still on its way, it decides about running requests.
                self._latest = (
                    ops.Pause("wait", False, stamp) if own.is_paused else ops.Resume(stamp)
                )
        for worker, own in statuses.items():
            differs = own.is_paused != isinstance(self._latest, ops.Pause)
            if differs and worker.link.alive and worker not in self._telling:
                self._tell(worker)

    async def describe(self) -> dict[WorkerView, list[ops.Description]]:
        """Each worker's `Description`s, by rank."""
        return {
            worker: [msgspec.json.decode(each, type=ops.Description) for each in by_rank]
            for worker, by_rank in (await self.run(ops.Describe())).items()
        }

    async def join(self, terms: ops.Join) -> None:
        """Gives the fleet's ranks consecutive places in a trainer's group."""
        workers = self._workers()
        sizes = (worker.info.tp * worker.info.pp for worker in workers)
        *firsts, end = accumulate(sizes, initial=terms.first_rank)
        if end > terms.world_size:
            message = f"the fleet's ranks would end at {end}, beyond the world_size that was given"
            raise ServingError("invalid", f"{message}: ask /get_world_size again")
        places = dict(zip(workers, firsts, strict=True))
        required(await call_each(workers, lambda each: replace(terms, first_rank=places[each])))

    async def transfer(self, tensors: ops.Receive | ops.Map) -> None:
        """Has all workers take a trainer's tensors. After an error, the whole update is dropped."""
        try:
            await (self._map(tensors) if isinstance(tensors, ops.Map) else self.run(tensors))
        except ServingError:
            await call_each(self._workers(), lambda _: ops.Discard())
            raise

    async def update(self, path: str, mode: ops.PauseMode = "wait") -> Updated:
        """Rolls out the checkpoint at `path`, or with no path the tensors that a trainer sent."""
        async with Rollout(self._workers()) as rollout:
            weights, last = await rollout.open(path), self._election.update
            stamp = _stamp_after(last.stamp if last else 0)
            origin = last.origin if last else self._election.weights
            await rollout.write(ops.Update(weights, stamp, origin, path), mode)
        _log.info("%d workers now serve weights %.16s", len(rollout.updated), weights)
        failed = {worker.id: str(error) for worker, error in rollout.failed.items()}
        return Updated(weights, [worker.id for worker in rollout.updated], failed)

    def catch_up(self) -> None:
        """Starts to update the workers that have missed the last update. Call it now and then."""
        if (update := self._election.update) and not self._catching_up:
            self._tried = {each for each in self._tried if each[0] in self._fleet.workers}
            behind = [
                worker
                for worker in self._fleet.workers.values()
                if self._election.is_behind(worker) and (worker.id, update.stamp) not in self._tried
            ]
            if behind := [each for each in behind if each.link.alive and each.status]:
                self._tried |= {(worker.id, update.stamp) for worker in behind}
                self._catching_up = asyncio.create_task(self._catch_up(behind, update))

    async def aclose(self) -> None:
        if task := self._catching_up:
            task.cancel()
            await asyncio.wait([task])

    async def _catch_up(self, behind: list[WorkerView], update: ops.Update) -> None:
        try:
            await call_each(behind, lambda _: ops.Outdate(update.stamp))
            if not update.path:
                raise ServingError("unavailable", "only the trainer has the weights")
            async with Rollout(self._with_neighbours(behind)) as rollout:
                # Another gateway may have been quicker.
                still = [each for each in rollout.workers if self._election.is_behind(each)]
                if still and update == self._election.update:
                    rollout.workers = [
                        w for w in self._with_neighbours(still) if w in rollout.workers
                    ]
                    if await rollout.open(update.path) != update.weights:
                        raise ServingError("invalid", f"{update.path} has changed")
                    await rollout.write(update, "wait")
        except ServingError as error:
            names = ", ".join(worker.id for worker in behind)
            _log.warning("%s missed an update, and must stay out until the next: %s", names, error)
        finally:
            self._catching_up = None

    def _tell(self, worker: WorkerView) -> None:
        self._telling.add(worker)
        job = ops.WeightsJob(new_job_id(), self._latest)
        worker.link.submit(job, lambda _: self._telling.discard(worker))

    def _with_neighbours(self, workers: list[WorkerView]) -> list[WorkerView]:
        """Adds the workers whose weights are the same memory."""
        shared = {each.weights.shares for each in workers if each.weights} - {""}
        others = (each for each in self._fleet.workers.values() if each.link.alive)
        return list({*workers, *(w for w in others if w.weights and w.weights.shares in shared)})

    async def _map(self, tensors: ops.Map) -> None:
        releasing: dict[WorkerView, list[int]] = {}
        cards: set[str] = set()
        for worker, by_rank in (await self.describe()).items():
            releasing[worker] = []
            for rank, description in enumerate(by_rank):
                if description.card not in cards and not worker.standby:
                    cards.add(description.card)
                    releasing[worker].append(rank)

        def mapping(worker: WorkerView) -> ops.Map:
            return replace(tensors, releasing_ranks=tuple(releasing[worker]))

        required(await call_each(releasing, mapping))

    def _workers(self) -> list[WorkerView]:
        """All that answer and are not leaving, also those that stand by, in a fixed order."""
        workers = [
            worker
            for _, worker in sorted(self._fleet.workers.items())
            if worker.link.alive and worker.status and worker.info.role != "encode"
        ]
        if not workers:
            raise ServingError("unavailable", "no worker is available")
        for worker in workers:
            if worker.weights is None:
                why = "runs an encoder" if worker.info.packs_inputs else "is of an older release"
                raise ServingError("invalid", f"worker {worker.id} {why}, and cannot do this")
        return workers


def _stamp_after(last: int) -> int:
    """The time in milliseconds, so that a gateway which has not seen `last` still goes beyond."""
    return max(time.time_ns() // 10**6, last + 1)
