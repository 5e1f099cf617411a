"""Answers a worker that lacks an item: with its inputs, or by having an encoder send its rows."""

import logging
from collections import Counter
from hashlib import blake2b

from baton.proto.control import Encode, Ended, Output, Provide, Wanted
from baton.proto.media import PIECE_BYTES, MediaItem, PromptMedia
from baton.services.common.link import new_job_id
from baton.services.router.fleet import Fleet
from baton.services.router.worker_view import WorkerView

# An item goes to its usual encoder, which may have its rows, unless that has so many more jobs.
_SPARE_JOBS = 1

_log = logging.getLogger(__name__)


class MediaSupplier:
    """Has the inputs of every running request, from `add` until `remove`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, fleet.on_wanted = fleet, self._answer
        self._items: dict[bytes, tuple[MediaItem, bytes]] = {}  # by hash, with their inputs
        self._users: Counter[bytes] = Counter()
        self._encoding: dict[int, tuple[bytes, WorkerView, int]] = {}  # hash, encoder and job

    def add(self, media: PromptMedia) -> None:
        for item in media.items:
            self._items[item.hash] = item, media.inputs[item.hash]
            self._users[item.hash] += 1

    def remove(self, media: PromptMedia) -> None:
        for item in media.items:
            self._users[item.hash] -= 1
            if not self._users[item.hash]:
                del self._users[item.hash], self._items[item.hash]
        for transfer, (key, encoder, job) in list(self._encoding.items()):
            if key not in self._items:
                del self._encoding[transfer]
                encoder.link.cancel(job)

    def encoders_for(self, worker: WorkerView) -> list[WorkerView]:
        """The live encode workers whose rows `worker` can use."""
        tower = worker.info.tower
        return [each for each in self._fleet.encoders if each.alive and each.info.tower == tower]

    def _answer(self, worker: WorkerView, wanted: Wanted) -> None:
        if wanted.hash not in self._items or wanted.transfer in self._encoding:
            return
        if wanted.destination is None or not (encoders := self.encoders_for(worker)):
            self._provide(worker, wanted)
            return
        most = min(each.link.open_jobs for each in encoders) + _SPARE_JOBS
        encoder = min(
            (each for each in encoders if each.link.open_jobs <= most),
            key=lambda each: blake2b(wanted.hash + each.id.encode()).digest(),
        )

        def on_end(ended: Output | Ended) -> None:
            del self._encoding[wanted.transfer]
            if isinstance(ended, Ended) and ended.error and wanted.hash in self._items:
                why = "invalid" if ended.error == "invalid" else ended.message
                _log.warning("%s runs a tower, because %s failed: %s", worker.id, encoder.id, why)
                self._provide(worker, wanted)

        item, job = self._items[wanted.hash][0], new_job_id()
        self._encoding[wanted.transfer] = wanted.hash, encoder, job
        request = Encode(job, item, wanted.transfer, wanted.destination, encoder.link.name)
        encoder.link.submit(request, on_end)

    def _provide(self, worker: WorkerView, wanted: Wanted) -> None:
        """Sends one piece. The worker asks for the next, so that pings never queue behind many."""
        if worker.id in self._fleet.workers:
            inputs, end = self._items[wanted.hash][1], wanted.offset + PIECE_BYTES
            piece = inputs[wanted.offset : end]
            worker.link.command(Provide(wanted.hash, wanted.offset, piece, end >= len(inputs)))
