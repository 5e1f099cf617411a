"""The workers that a gateway can use."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from baton.proto.control import Wanted
from baton.proto.directory import WorkerInfo
from baton.services.router.unindexed import UnindexedHolders
from baton.services.router.worker_view import WorkerView

SHORTLIST = 3

_log = logging.getLogger(__name__)


class WorkerGroup(dict[str, WorkerView]):
    """Interchangeable workers, by id: they have the same role, KV fingerprint and context."""

    def __init__(self, workers: Iterable[WorkerView] = ()) -> None:
        self.workers = list(workers)
        super().__init__((worker.id, worker) for worker in self.workers)
        self.is_large = len(self) > 4 * SHORTLIST  # then a job considers only a shortlist

    def sample(self) -> list[WorkerView]:
        """A few live workers at random, or all the workers of a small group."""
        if not self.is_large:
            return self.workers
        some = random.choices(self.workers, k=SHORTLIST)  # quicker, and a repeat does no harm
        if all(worker.alive for worker in some):
            return some
        live = [worker for worker in self.workers if worker.alive]
        return random.sample(live, min(len(live), SHORTLIST))


class Fleet:
    """A view of each worker. Redis lists them, but only their own replies show them alive."""

    def __init__(self, config_digest: str, peer_timeout: float, secret: str | None) -> None:
        self.workers: dict[str, WorkerView] = {}
        self.groups: list[WorkerGroup] = []
        self.encoders: list[WorkerView] = []  # they are in no group, and never count as `live`
        self.on_wanted: Callable[[WorkerView, Wanted], None] = lambda *_: None
        self.on_weights: Callable[[WorkerView], None] = lambda _: None
        self.fingerprints: set[str] = set()
        self.is_large = False  # True if any group is large
        self.unindexed = UnindexedHolders()
        self._config_digest = config_digest
        self._peer_timeout, self._secret = peer_timeout, secret
        self._ignored: set[str] = set()

    def live(self) -> list[WorkerView]:
        return [each for each in self.workers.values() if each.alive and each.info.role != "encode"]

    def update(self, listed: list[WorkerInfo]) -> None:
        """Connects to newly listed workers, and drops those that are both gone and unlisted."""
        ids = {info.id for info in listed}
        self._ignored &= ids
        for info in listed:
            if info.id not in self.workers and info.id not in self._ignored:
                self._admit(info)
        for worker in [each for each in self.workers.values() if each.gone]:
            if worker.id not in ids:
                _log.info("%s worker %s has left", worker.info.role, worker.id)
                self.workers.pop(worker.id).link.close()
        self._regroup()

    def _regroup(self) -> None:
        groups: dict[object, list[WorkerView]] = defaultdict(list)
        for worker in self.workers.values():
            info = worker.info
            kind = info.role, info.fingerprint, info.max_model_len, info.tasks, info.modalities
            groups["encode" if info.role == "encode" else kind].append(worker)
        self.encoders = groups.pop("encode", [])
        self.groups = list(map(WorkerGroup, groups.values()))
        self.fingerprints = {group.workers[0].info.fingerprint for group in self.groups}
        self.is_large = any(group.is_large for group in self.groups)

    def close(self) -> None:
        # Emptied first: closing a link makes its jobs look for another worker.
        workers, self.workers, self.groups, self.encoders = self.workers, {}, [], []
        for worker in workers.values():
            worker.link.close()

    def _admit(self, info: WorkerInfo) -> None:
        try:
            self._check(info)
            worker = WorkerView(info, self._peer_timeout, self._secret, self.unindexed)
        except ValueError as error:
            self._ignored.add(info.id)
            _log.warning("ignoring %s worker %s: %s", info.role, info.id, error)
        else:
            self.workers[info.id], worker.link.others_answer = worker, self._any_answers
            worker.on_weights = partial(self._note_weights, worker)
            worker.link.on_wanted = partial(self.on_wanted, worker)
            _log.info("%s worker %s has joined at %s", info.role, info.id, info.address)

    def _note_weights(self, worker: WorkerView) -> None:
        self._regroup()  # its fingerprint may be new
        self.on_weights(worker)

    def _any_answers(self) -> bool:
        return any(worker.alive and worker.link.answers for worker in self.workers.values())

    def _check(self, info: WorkerInfo) -> None:
        if info.config_digest != self._config_digest:
            raise ValueError(f"its model, {info.model!r}, has another config.json than this one")
