"""Decides which weights a fleet serves when its workers have several.

The weights in service stay so while any worker that has them is not leaving. Workers with other
weights stand by until then, so an operator replaces the weights by draining the old workers. A
crash is no such decision, so after one those on standby wait for the old weights to come back.

After an update in place, the weights in service are those of the latest update that any worker has
reported, and only another update or a drain in favour of a new checkpoint changes that.

Gateways agree through one key in Redis. Without Redis each applies the same rule on its own.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection

from baton.proto.weights import Update
from baton.services.directory import Directory
from baton.services.router.worker_view import WorkerView

COMEBACK_SECONDS = 600  # for a crashed worker to be restarted and to load its weights

_log = logging.getLogger(__name__)


class WeightsElection:
    def __init__(self, directory: Directory, config_digest: str) -> None:
        self._directory, self._config_digest = directory, config_digest
        self._weights = ""  # in service, unless there has been an update
        self.update: Update | None = None
        self._announced: set[str] = set()  # ids of the workers that were logged as standing by
        # As of the last moment at which a worker served the weights:
        self._served_at = 0.0
        self._holders: list[WorkerView] = []
        self._rivals: set[str] = set()  # ids of the workers that had other weights
        self._warned_of_crash = False

    @property
    def weights(self) -> str:
        """The identity of the weights in service."""
        return self.update.weights if self.update else self._weights

    def is_behind(self, worker: WorkerView) -> bool:
        """True if the worker has missed an update, and did not start with a new checkpoint."""
        if not (self.update and (own := worker.weights) and worker.standby):
            return False
        return own.is_stale or own.update is not None or own.weights == self.update.origin

    def note(self, worker: WorkerView, workers: Collection[WorkerView]) -> None:
        """Records a change in a worker's `weights`. Call it as soon as they change."""
        update = worker.weights.update if worker.weights and not worker.leaving else None
        if update and update.stamp > (self.update.stamp if self.update else 0):
            self.update = update
        for each in workers if update else [worker]:
            self._mark(each)

    async def run(self, workers: Collection[WorkerView]) -> None:
        """Sets `standby` on each worker. Call it after each reading of the directory."""
        if self.update and self._is_replaced(workers):
            self._weights, self.update = self.update.weights, None
        if not self.update:
            await self._elect(workers)
        for worker in workers:
            self._mark(worker)
            is_new = worker.standby and worker.status and worker.id not in self._announced
            if is_new and not (worker.leaving or self.is_behind(worker)):
                _log.warning(
                    "worker %s has other weights (%.16s) than the fleet serves (%.16s). It gets "
                    "no requests unless all workers with the fleet's weights stop",
                    *(worker.id, worker.info.weights, self.weights),
                )
        self._announced = {worker.id for worker in workers if worker.standby and worker.status}

    def _mark(self, worker: WorkerView) -> None:
        # A worker of a release that named no weights cannot be checked, and serves as it did.
        worker.standby = worker.info.weights not in ("", self.weights)
        if own := worker.weights:
            worker.standby = own.is_stale or (worker.standby and not own.is_outgoing)

    def _is_replaced(self, workers: Collection[WorkerView]) -> bool:
        """True if the updated workers have been drained, and others have a new checkpoint."""
        staying = [worker for worker in workers if not (worker.leaving or worker.gone)]
        if holders := [worker for worker in staying if worker.info.weights == self.weights]:
            self._holders = holders
            return False
        has_rival = any(w.status and w.info.weights and not self.is_behind(w) for w in staying)
        return has_rival and any(worker.leaving for worker in self._holders)

    async def _elect(self, workers: Collection[WorkerView]) -> None:
        weights, eligible = self._weights, self._eligible(workers)
        for _ in range(2):  # Redis may name weights whose workers have all left
            if not (proposal := _propose(weights, eligible) or weights):
                break
            weights = await self._directory.agree_on_weights(self._config_digest, weights, proposal)
            if weights == proposal:
                break
        if self._weights not in ("", weights):
            _log.warning("the fleet now serves weights %.16s, not %.16s", weights, self._weights)
        self._weights = weights

    def _eligible(self, workers: Collection[WorkerView]) -> Collection[WorkerView]:
        """The workers whose weights may go into service.

        One that joins after a crash is eligible, since it may be the crashed one with new weights.
        """
        if not self._weights:
            return workers
        own = [worker for worker in workers if worker.info.weights == self._weights]
        if holders := [worker for worker in own if not (worker.leaving or worker.gone)]:
            self._served_at, self._holders, self._warned_of_crash = time.monotonic(), holders, False
            self._rivals = {worker.id for worker in workers} - {worker.id for worker in own}
            return workers
        drained = any(worker.leaving for worker in self._holders)
        if drained or time.monotonic() - self._served_at > COMEBACK_SECONDS:
            return workers
        if self._rivals & self._announced and not self._warned_of_crash:
            self._warned_of_crash = True
            _log.warning(
                "the last worker with weights %.16s has gone without a drain. Those on standby "
                "take over if none is back within %d s, or as soon as one of them is restarted",
                *(self._weights, COMEBACK_SECONDS),
            )
        return [worker for worker in workers if worker.id not in self._rivals]


def _propose(current: str, workers: Collection[WorkerView]) -> str:
    """`current` if a worker has those weights. Else those of most workers, or of the oldest."""
    start_times: dict[str, list[float]] = defaultdict(list)
    for worker in workers:
        is_stale = worker.weights and worker.weights.is_stale
        if worker.info.weights and not (worker.leaving or is_stale):
            start_times[worker.info.weights].append(worker.info.started)
    if current in start_times:
        return current
    ranked = [(-len(times), min(times), weights) for weights, times in start_times.items()]
    return min(ranked)[2] if ranked else ""
