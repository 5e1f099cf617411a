"""Which CPU workers share their weights, the file in which they do, and whether all copies fit."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton.engine.memory import check_card_fits, check_host_fits, replica_bytes
from baton.models.loading.hub import Checkpoint
from baton.services.common.shared_weights.setup import FILE_VARIABLE
from baton.services.launcher.plan import WorkerPlan

if TYPE_CHECKING:
    from baton.models.spec import ModelSpec


def weight_copies(workers: Sequence[WorkerPlan]) -> list[list[int]]:
    """For each copy of the model in the host's memory, the indices of the workers that use it."""
    copies: dict[object, list[int]] = {}
    for index, worker in enumerate(workers):
        if not worker.engine.cards and worker.role != "encode":
            form = worker.engine.weights_form if worker.ranks == 1 else index
            copies.setdefault(form, []).append(index)
    return list(copies.values())


def check_weights_fit(
    checkpoint: Checkpoint, spec: "ModelSpec", workers: Sequence[WorkerPlan], cards: Sequence[int]
) -> None:
    """Raises SetupError unless the workers' weights fit the host and their cards.

    Each worker checks too, but only after the download, and only for itself.
    """
    engines = [workers[group[0]].engine for group in weight_copies(workers)]
    sizes = (
        replica_bytes(spec, e, checkpoint.folder, False) * e.data_parallel_size for e in engines
    )
    check_host_fits(checkpoint.name, sum(sizes))
    for engine in (w.engine for w in workers if w.engine.cards and w.role != "encode"):
        size, card = replica_bytes(spec, engine, checkpoint.folder, True), cards[engine.cards[0]]
        check_card_fits(checkpoint.name, size, engine.ranks, card)


class WeightFiles:
    """A file, empty at first, for each copy that several workers start with."""

    def __init__(self, workers: Sequence[WorkerPlan], scratch: str) -> None:
        self._paths = {
            workers[group[0]].engine.weights_form: _make_file(scratch, number)
            for number, group in enumerate(weight_copies(workers))
            if len(group) > 1
        }

    def environment(self, worker: WorkerPlan) -> dict[str, str]:
        """What tells a worker, perhaps one that is added later, the file that suits it."""
        path = self._paths.get(worker.engine.weights_form)
        return (
            {FILE_VARIABLE: path} if path and weight_copies([worker]) and worker.ranks == 1 else {}
        )


def _make_file(scratch: str, number: int) -> str:
    """The path of an empty file that lasts as long as the launcher. On Linux it is in memory."""
    if sys.platform == "linux":
        return f"/proc/{os.getpid()}/fd/{os.memfd_create('weights')}"
    with open(path := os.path.join(scratch, f"cpu-weights-{number}"), "xb"):
        return path
