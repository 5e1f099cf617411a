"""An encode worker's loop: it runs only a tower, and sends the rows to whoever wants them."""

from dataclasses import dataclass
from queue import Empty, SimpleQueue

from baton.engine.media.cache import MediaCache, MediaUse
from baton.engine.media.tower_runner import TowerRunner
from baton.proto.control import (
    AdminJob,
    Cancel,
    Drain,
    Encode,
    Ended,
    ErrorKind,
    Generate,
    Lend,
    Load,
    Provide,
    Report,
)
from baton.proto.ranks import Send, Sent
from baton.services.worker.health import Health
from baton.services.worker.network import Network
from baton.services.worker.ranks.media_port import MediaPort
from baton.services.worker.transfer.media import MediaFetcher

_WAIT_SECONDS = 0.25


@dataclass
class _Job:
    request: Encode
    use: MediaUse
    is_sending: bool = False  # then only its `Sent` ends it, since its blocks are being read


class Encoder:
    """An encode worker's loop.

    Jobs take room for their rows in the order of arrival. A cached item runs no tower.
    """

    def __init__(
        self,
        health: Health,
        towers: TowerRunner,
        port: MediaPort,
        network: Network,
        inbox: SimpleQueue[object],
    ) -> None:
        self._health, self._towers, self._network, self._inbox = health, towers, network, inbox
        self._endpoint, self._port = port.endpoint, port.port
        self._cache = MediaCache(towers.num_blocks, towers.run)
        self._fetcher = MediaFetcher(self._cache, network.ask)
        self._jobs: dict[int, _Job] = {}

    def submit(self, message: object) -> None:
        self._inbox.put(message)

    def run(self) -> None:
        """Serves until the worker has drained."""
        while not self._health.drained:
            try:
                self._handle(self._inbox.get(timeout=0 if self._cache.has_work else _WAIT_SECONDS))
            except Empty:
                if self._cache.has_work:
                    for job, why in self._cache.run_next().items():
                        self._end(job, "invalid", why)
                for job in self._fetcher.check_deadlines():
                    self._end(job, "lost", "the item's inputs did not arrive")
            self._advance()

    def _handle(self, message: object) -> None:
        match message:
            case Encode():
                if refusal := self._refusal(message):
                    self._end(message.job, "invalid", refusal)
                else:
                    use = MediaUse(message.job, (message.item,), (message.supplier,))
                    self._jobs[message.job] = _Job(message, use)
            case Provide():
                self._fetcher.on_provide(message)
            case Sent():
                (sent,) = (
                    j for j, each in self._jobs.items() if each.request.transfer == message.job
                )
                self._end(sent, "lost" if message.error else None, message.error or "")
            case Cancel() if (job := self._jobs.get(message.job)) and not job.is_sending:
                self._end(message.job, "lost", "it was cancelled")
            case AdminJob(command="reset-prefix-cache"):
                self._cache.clear()
                self._end(message.job)
            case AdminJob() | Generate() | Lend():
                self._end(message.job, "invalid", "an encode worker only runs a tower")
            case Drain():
                self._health.drain()

    def _refusal(self, request: Encode) -> str:
        towers, destination = self._towers, request.destination
        if (destination.fingerprint, destination.layout) != (towers.fingerprint, (towers.layout,)):
            return "the two workers differ in weights or in number type"
        if request.item.num_rows > self._cache.capacity:
            return f"the item has more tokens than --mm-cache-tokens {self._cache.capacity}"
        if any(job.request.transfer == request.transfer for job in self._jobs.values()):
            return "its transfer is under way already"
        return ""

    def _advance(self) -> None:
        """Reserves rows, asks for inputs, sends what is ready, and publishes the load."""
        jobs = self._jobs.values()
        all(self._cache.reserve(job.use, 0) for job in jobs)
        self._fetcher.ask_for_new()
        for job in jobs:
            if (entry := job.use.held.get(0)) and entry.is_ready and not job.is_sending:
                request, job.is_sending = job.request, True
                what = request.transfer, 0, entry.item.num_rows, entry.blocks
                self._port.execute(Send(*what, request.destination, (self._endpoint,)))
        running = sum(bool(job.use.held) for job in jobs)
        load = Load(running=running, waiting=len(jobs) - running, tower_runs=self._cache.tower_runs)
        self._health.update(load, busy=bool(jobs))

    def _end(self, job: int, error: ErrorKind | None = None, message: str = "") -> None:
        if ended := self._jobs.pop(job, None):
            ended.use.release()
        self._network.report(Report(ended=[Ended(job, error, message)]))
