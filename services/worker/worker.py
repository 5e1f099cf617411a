"""The engine thread's loop: it takes messages from one queue, and steps the engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from baton.engine.cache.conversations import Turn
from baton.engine.engine import Engine
from baton.kv_transfer.disk.folder import Folder
from baton.proto.control import (
    AdminJob,
    Cancel,
    Drain,
    Encode,
    Ended,
    ErrorKind,
    Generate,
    Lend,
    Mark,
    Output,
    Provide,
    Recall,
    Report,
    SetRole,
)
from baton.proto.disk import DiskCommand
from baton.proto.hashing import split_hashes
from baton.proto.kv import Destination
from baton.proto.media import is_media_transfer
from baton.proto.ranks import Arrived, Dropped, Event, Released, Sent, TransferCommand
from baton.proto.weights import RankDone, WeightsJob, WeightsStatus
from baton.services.worker.admin import run_admin_job
from baton.services.worker.control import EngineMessage
from baton.services.worker.disk.tier import DiskTier, TierEvent
from baton.services.worker.health import Health
from baton.services.worker.jobs import Jobs
from baton.services.worker.network import Network
from baton.services.worker.profiler import Profiler
from baton.services.worker.ranks.group import RankGroup
from baton.services.worker.transfer.local import LocalKv
from baton.services.worker.transfer.media import MediaFetcher
from baton.services.worker.transfer.pull import Pulls
from baton.services.worker.weights.control import WeightsControl

# How often deadlines are checked and the load is updated: while steps run, while jobs wait but
# none can run, and with no jobs.
_TICK_SECONDS, _WAITING_SECONDS, _IDLE_SECONDS = 0.02, 0.25, 1.0


class Prepared:
    """Wakes the loop: a grammar or an adapter is ready, or another replica calls for a step."""


@dataclass(frozen=True)
class AdminJobDone:
    ended: Ended


# These come from clients, from the sources of pulls, from the ranks, and from helper threads.
InboxItem = EngineMessage | Output | Ended | Event | TierEvent | Prepared | AdminJobDone


class Worker:
    """Hands each message to the part that it is for, and publishes the worker's load."""

    def __init__(
        self,
        health: Health,
        engine: Engine,
        ranks: RankGroup,
        network: Network,
        inbox: SimpleQueue[InboxItem],
        *,
        profiler: Profiler,
        max_waiting: int,
        peer_timeout: float,
        when_idle: Callable[[], None] | None = None,
        disk_folder: Folder | None = None,
    ) -> None:
        self._engine, self._ranks, self._network, self._inbox = engine, ranks, network, inbox
        layout = tuple(shard.layout for shard in engine.model.runner.rank.cache.shards)
        self._kv = LocalKv(
            engine.cache, ranks.endpoints, engine.model.fingerprint, layout, self._execute_on_ranks
        )
        self._pulls = Pulls(self._kv, engine.queues, network, peer_timeout)
        self._disk: DiskTier | None = None
        if disk_folder:
            disk_folder.publish = network.publish_disk
            self._disk = DiskTier(self._kv, engine, disk_folder, inbox.put, peer_timeout)
        self._media: MediaFetcher | None = None
        if engine.media and (towers := engine.model.runner.towers):
            pools = Destination(ranks.media_endpoints, 0, towers.fingerprint, (towers.layout,))
            self._media = MediaFetcher(engine.media, network.ask, pools, ranks.execute)
        self._health, self._profiler, self._when_idle = health, profiler, when_idle
        self._jobs = Jobs(
            engine,
            self._pulls,
            self._disk,
            max_waiting,
            network.report,
            lambda: inbox.put(Prepared()),
        )
        self._arrival_times: dict[int, float] = {}  # of the jobs that are still in the inbox
        self._dropped_frames = 0
        self._weights = WeightsControl(self, engine)
        health.weights = self._weights.status
        self._tick()

    def submit(self, message: EngineMessage) -> None:
        """Queues a client's message. The network thread calls this."""
        if isinstance(message, Generate):  # time in the inbox counts as queueing
            self._arrival_times[message.job] = time.monotonic()
        self._inbox.put(message)

    def run(self) -> None:
        """Serves until the worker has drained."""
        while not self._health.drained:
            while not self._inbox.empty():
                self._handle(self._inbox.get())
            self._jobs.flush()
            outputs = self._engine.step()
            if self._media:
                self._media.ask_for_new()
            self._jobs.after_step(outputs or [])
            self._jobs.flush()
            if outputs:
                self._give_way()
            if outputs is None and self._when_idle:
                self._when_idle()
            has_more_to_write = self._disk and self._disk.advance()
            if outputs is None and not has_more_to_write:
                self._wait_for_work()
            elif time.monotonic() - self._health.updated > _TICK_SECONDS:
                self._tick()

    def run_on_ranks(self, job: WeightsJob) -> None:
        self._jobs.flush()
        with self._health.loading():
            self._ranks.execute(job)

    def end_jobs(self, error: ErrorKind) -> None:
        self._jobs.end_all(error)

    def send(self, message: Output | Ended) -> None:
        self._jobs.flush()
        is_output = isinstance(message, Output)
        self._network.report(Report([message]) if is_output else Report(ended=[message]))  # type: ignore[list-item]

    def announce(self, status: WeightsStatus) -> None:
        self._jobs.flush()
        self._health.weights, self._kv.fingerprint = status, status.fingerprint
        if self._media:
            self._media.note_tower(status.tower)
        self._network.announce(status)

    def _give_way(self) -> None:
        if (cores := self._ranks.core_share) and (running := self._engine.queues.running):
            cores.give_way(len(running), min(seq.max_gap for seq in running), self._inbox.empty)

    def _execute_on_ranks(self, command: TransferCommand | DiskCommand) -> None:
        self._engine.move_blocks()
        self._ranks.execute(command)

    def _handle(self, item: InboxItem) -> None:
        match item:
            case Generate() | Lend():
                arrived = self._arrival_times.pop(item.job, time.monotonic())
                if refusal := self._weights.refusal(item):
                    self._jobs.report_end(refusal)
                    return
                try:
                    if isinstance(item, Generate):
                        self._jobs.accept(item, arrived)
                    else:
                        self._jobs.lend(item)
                except ValueError as error:
                    self._jobs.report_end(Ended(item.job, "invalid", str(error)))
            case WeightsJob():
                self._weights.handle(item)
            case RankDone():
                self._weights.on_done(item)
            case AdminJob():
                if self._disk and item.command == "reset-prefix-cache":
                    self._disk.clear()
                run_admin_job(
                    item, self._engine, self._profiler, lambda e: self._inbox.put(AdminJobDone(e))
                )
            case AdminJobDone():
                self._jobs.report_end(item.ended)
            case Cancel() if item.job in self._jobs.live:
                self._jobs.cancel(item)
            case Cancel():
                self._weights.on_cancel(item.job)
            case Recall():
                self._jobs.recall(item.job)
            case Output() | Ended():
                self._pulls.on_reply(item)
            case Provide() if self._media:
                self._media.on_provide(item)
            case Arrived() if self._media and is_media_transfer(item.job):
                self._engine.queues.changed |= self._media.on_arrived(item)
            case Released() if self._media and is_media_transfer(item.job):
                self._media.on_released(item)
            case Encode():
                self._jobs.report_end(Ended(item.job, "invalid", "this is no encode worker"))
            case Arrived():
                self._pulls.on_arrived(item)
            case Released():
                self._pulls.on_released(item)
            case Sent():
                self._jobs.on_sent(item)
            case Dropped():
                self._dropped_frames += 1
            case Drain():
                self._health.drain()
            case SetRole():
                self._health.set_role(item.role)
                self._engine.scheduler.chunker.turned_to_prefill = item.role == "prefill"
            case Mark():
                turn = Turn(split_hashes(item.hashes), item.prompt_length, item.cached_tokens)
                self._engine.conversations.mark(turn, item.owner, item.seconds)
            case _ if self._disk and isinstance(item, TierEvent):
                self._disk.handle(item)

    def _tick(self) -> None:
        """Checks deadlines, and publishes the cache's changes and the worker's load."""
        self._profiler.check_deadline()
        for pull in list(self._pulls.running.values()):
            if self._inbox.empty():  # else the KV may have arrived during a long step
                pull.check_deadline()
        for overdue in self._media.check_deadlines() if self._media and self._inbox.empty() else ():
            if job := self._jobs.live.get(overdue):
                self._jobs.end(job, "lost", "its media did not arrive")
        if self._disk and self._inbox.empty():
            self._disk.check_deadlines()
        self._jobs.check_deadlines()
        if changes := self._engine.cache.take_changes():
            self._network.publish(changes)
        load = self._engine.load()
        load.blocks_quarantined = self._pulls.num_quarantined_blocks
        load.kv_bytes_received = self._pulls.bytes_received
        load.borrowed_tokens = self._pulls.borrowed_tokens
        load.transfer_rate = self._jobs.push_stats.token_rate.value
        load.kv_routes = self._jobs.push_stats.routes
        load.media_received = self._media.items_received if self._media else 0
        load.dropped_frames = self._dropped_frames
        if self._disk:
            self._disk.report(load)
        queue = load.waiting - len(self._engine.queues.receiving)
        if adapters := self._engine.adapters:
            self._health.adapters = adapters.digests
            self._health.adapter_use = adapters.use_by(self._engine.queues)
        busy = bool(self._jobs.live or (self._disk and self._disk.is_busy))
        self._health.update(load, busy=busy, queue=queue)

    def _wait_for_work(self) -> None:
        self._tick()
        self._weights.advance(not (self._jobs.live or (self._disk and self._disk.uses_pool)))
        if not self._health.drained:
            seconds = _WAITING_SECONDS if self._jobs.live else _IDLE_SECONDS
            try:
                item = self._inbox.get(
                    timeout=_TICK_SECONDS if self._weights.is_waiting else seconds
                )
            except Empty:
                return
            self._handle(item)
