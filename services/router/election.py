"""Decides which weights a fleet serves when its workers have several.

The weights in service stay so while any worker that has them is not leaving. Workers with other
weights stand by until then, so an operator replaces the weights by draining the old workers. A
crash is no such decision, so after one those on standby wait for the old weights to come back.

Gateways agree through one key in Redis. Without Redis each applies the same rule on its own.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection

from baton.services.directory import Directory
from baton.services.router.worker_view import WorkerView

COMEBACK_SECONDS = 600  # for a crashed worker to be restarted and to load its weights

_log = logging.getLogger(__name__)


class WeightsElection:
    def __init__(self, directory: Directory, config_digest: str) -> None:
        self._directory, self._config_digest = directory, config_digest
        self._weights = ""  # in service
        self._announced: set[str] = set()  # ids of the workers that were logged as standing by
        # As of the last moment at which a worker served the weights:
        self._served_at = 0.0
        self._holders: list[WorkerView] = []
        self._rivals: set[str] = set()  # ids of the workers that had other weights
        self._warned_of_crash = False

    async def run(self, workers: Collection[WorkerView]) -> None:
        """Sets `standby` on each worker. Call it after each reading of the directory."""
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
        for worker in workers:
            # A worker of a release that named no weights cannot be checked, and serves as it did.
            worker.standby = worker.info.weights not in ("", weights)
            if worker.standby and not worker.leaving and worker.id not in self._announced:
                _log.warning(
                    "worker %s has other weights (%.16s) than the fleet serves (%.16s). It gets "
                    "no requests unless all workers with the fleet's weights stop",
                    *(worker.id, worker.info.weights, weights),
                )
        self._announced = {worker.id for worker in workers if worker.standby}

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
        if worker.info.weights and not worker.leaving:
            start_times[worker.info.weights].append(worker.info.started)
    if current in start_times:
        return current
    ranked = [(-len(times), min(times), weights) for weights, times in start_times.items()]
    return min(ranked)[2] if ranked else ""
