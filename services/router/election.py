"""Decides which weights a fleet serves when its workers have several.

The weights in service stay so while any worker that has them is not leaving. Workers with other
weights stand by until then, so an operator replaces the weights by stopping the old workers.
Gateways agree through one key in Redis. Without Redis each applies the same rule on its own.
"""

import logging
from collections import defaultdict
from collections.abc import Collection

from baton.services.directory import Directory
from baton.services.router.worker_view import WorkerView

_log = logging.getLogger(__name__)


class WeightsElection:
    def __init__(self, directory: Directory, config_digest: str) -> None:
        self._directory, self._config_digest = directory, config_digest
        self._weights = ""  # in service
        self._announced: set[str] = set()  # ids of the workers that were logged as standing by

    async def run(self, workers: Collection[WorkerView]) -> None:
        """Sets `standby` on each worker. Call it after each reading of the directory."""
        weights = self._weights
        for _ in range(2):  # Redis may name weights whose workers have all left
            if not (proposal := _propose(weights, workers)):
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
