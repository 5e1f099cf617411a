"""Takes one update through the workers, a few at a time, while the others serve."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from baton.proto import weights as ops
from baton.proto.control import Ended
from baton.services.common.link import new_job_id
from baton.services.router.errors import ServingError
from baton.services.router.weights.calls import (
    Results,
    call_each,
    error_of,
    failures,
    first_reply,
    required,
    succeeded,
)
from baton.services.router.worker_view import WorkerView

WAVES = 4  # so about a quarter of a large fleet is out of service at a time
_RETRY_SECONDS = 0.1


class Rollout:
    """An async context manager, inside which no other gateway updates these workers.

    If this gateway dies, each worker notices, and serves the weights that it has by then.
    """

    def __init__(self, workers: Iterable[WorkerView]) -> None:
        self._asked = sorted(workers, key=lambda worker: worker.id)  # one order, so no deadlock
        self._claims: dict[WorkerView, int] = {}
        self.workers: list[WorkerView] = []  # those that are still to be updated
        self.updated: list[WorkerView] = []
        self.failed: dict[WorkerView, ServingError] = {}

    async def __aenter__(self) -> Self:
        try:
            for worker in self._asked:
                await self._claim(worker)
        except BaseException:
            self._cancel_claims()
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not asyncio.CancelledError:
                await self._release(list(self._claims))
        finally:
            self._cancel_claims()

    async def open(self, path: str) -> str:
        """Has all workers read and hash the new weights while they serve. Gives their identity."""
        results = await self._call(self.workers, lambda claim: ops.Open(claim, path))
        self.workers = list(opened := required(results))
        weights, *others = {each for by_rank in opened.values() for each in by_rank}
        if others:
            raise ServingError("invalid", "the workers do not all find the same weights there")
        return weights

    async def write(self, update: ops.Update, mode: ops.PauseMode) -> None:
        """Writes the update to the workers, wave by wave.

        Raises ServingError only if no worker has been updated.
        """
        for wave in _waves(self.workers):
            workers: Iterable[WorkerView] = wave
            for step in (lambda claim: ops.Close(claim, mode), ops.Check):
                results = await self._call(workers, step)
                refused = any(each.kind == "invalid" for each in failures(results).values())
                if refused and not self.updated:
                    required(results)
                workers = succeeded(results)
            written = await self._call(workers, lambda claim: ops.Write(claim, update))
            released = await self._release(wave)
            self.updated += [each for each in succeeded(written) if each in succeeded(released)]
            if not self.updated and any(e.kind == "invalid" for e in failures(written).values()):
                break  # the same would take every other worker out of service
        if not self.updated:
            required(dict(self.failed))

    async def _claim(self, worker: WorkerView) -> None:
        deadline = time.monotonic() + ops.CLOSE_SECONDS
        while True:
            claim = self._claims[worker] = new_job_id()
            job = ops.WeightsJob(claim, ops.Claim(serves_on=not worker.standby))
            if not isinstance(reply := await first_reply(worker, job), Ended):
                self.workers.append(worker)
                return
            worker.link.cancel(self._claims.pop(worker))
            if reply.error == "lost":
                self.failed[worker] = error_of(worker, reply)
                return
            if reply.error != "busy" or time.monotonic() > deadline:
                raise error_of(worker, reply)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _call(
        self, workers: Iterable[WorkerView], step: Callable[[int], ops.Operation]
    ) -> Results:
        results = await call_each(workers, lambda worker: step(self._claims[worker]))
        self.failed = failures(results) | self.failed
        return results

    async def _release(self, workers: Sequence[WorkerView]) -> Results:
        results = await self._call([each for each in workers if not each.failed], ops.Release)
        for worker in workers:
            worker.link.cancel(self._claims.pop(worker))
        return results

    def _cancel_claims(self) -> None:
        while self._claims:
            worker, claim = self._claims.popitem()
            worker.link.cancel(claim)


def _waves(workers: Sequence[WorkerView]) -> list[list[WorkerView]]:
    """Divides the workers into waves, each of which is updated at once.

    Workers that share memory are in one wave, and a paused fleet is one wave.
    """
    if all(worker.phase == "closed" for worker in workers):
        return [list(workers)]
    sharing: dict[str, list[WorkerView]] = defaultdict(list)
    for worker in workers:
        sharing[(worker.weights and worker.weights.shares) or worker.id].append(worker)
    groups = list(sharing.values())
    count = min(len(groups), WAVES)
    # Ids start with the role, so each wave takes its share of every role.
    return [[each for group in groups[first::count] for each in group] for first in range(count)]
