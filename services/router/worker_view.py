"""One worker as a gateway knows it: its last status, and what has been sent there since."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from baton.proto.control import Load, Status
from baton.proto.directory import WorkerInfo
from baton.proto.weights import Phase, WeightsStatus
from baton.services.common.link import WorkerLink
from baton.services.common.worker_snapshot import WorkerSnapshot
from baton.services.directory import Match
from baton.services.router.costs import Candidate, Demand, full_rate
from baton.services.router.queue_delay import QueueDelay
from baton.services.router.unindexed import UnindexedHolders, UnindexedPrefixes


class Work(NamedTuple):
    """An amount of load on a worker."""

    queued_tokens: int = 0
    sequences: int = 0
    held_tokens: int = 0


class WorkerView:
    """The link to one worker, and this gateway's estimate of its load and its cache."""

    def __init__(
        self, info: WorkerInfo, peer_timeout: float, secret: str | None, holders: UnindexedHolders
    ) -> None:
        self.id, self.info = info.id, info  # `info` has the role that the worker last reported
        self.status: Status | None = None  # also None if another worker has taken over its address
        # True if its weights are not those that the fleet serves, or have yet to be checked.
        self.standby = bool(info.weights)
        self.weights: WeightsStatus | None = None  # as it last reported, and as in `info`
        self.phase: Phase = "serving"
        self.on_weights: Callable[[], None] = lambda: None
        self.link = WorkerLink(info.address, peer_timeout, secret)
        self.link.on_status = self.note_status
        # A status can be a ping old, which is too old in a burst. So this gateway counts its own
        # work, and takes from the status only other gateways' work: what exceeds its own peak since
        # the previous status.
        self._own = self._peak = self._others = Work()
        self._full_rate = 0.0
        self.queue_delay = QueueDelay()
        # Prompts that it has been sent but has not computed yet.
        self.pending = UnindexedPrefixes(self.id, holders)
        # Cached too recently for the index to list.
        self.just_cached = UnindexedPrefixes(self.id, holders)

    @property
    def adapters(self) -> list[str] | None:
        """The digests of the worker's loaded adapters, or None if it does not serve LoRA."""
        return status.adapters if (status := self.status) else None

    @property
    def alive(self) -> bool:
        return self.link.alive and self.status is not None and not self.standby

    @property
    def leaving(self) -> bool:
        return self.status is not None and self.status.state in ("draining", "stopping")

    @property
    def draining(self) -> bool:
        return (status := self.link.status) is not None and status.state == "draining"

    @property
    def sequences(self) -> int:
        """The number of sequences that this gateway has at the worker."""
        return self._own.sequences

    @property
    def gone(self) -> bool:
        """True if the link is lost, or another worker answers at the address."""
        return self.link.lost or self.status is not self.link.status

    @property
    def failed(self) -> bool:
        """True if the worker will not finish the jobs that it holds."""
        return self.gone or self.status is None or self.status.state not in ("ready", "draining")

    def snapshot(self) -> WorkerSnapshot:
        status = self.status
        if status is not None and not self.link.silent:
            state: str = status.state
            if state == "ready" and (self.standby or self.phase != "serving"):
                state = "standby" if self.standby else "paused"
            return WorkerSnapshot(
                self.info, state, status.load, status.adapters, status.adapter_use
            )
        # An unreachable worker keeps its last counters, but its gauges are stale.
        load = replace(
            status.load if status else Load(), running=0, waiting=0, queued_tokens=0, blocks_held=0
        )
        return WorkerSnapshot(self.info, "unreachable", load)

    @property
    def queued_tokens(self) -> int:
        return self._own.queued_tokens + self._others.queued_tokens

    @property
    def _free_tokens(self) -> int:
        assert self.status is not None
        pool_tokens = self.status.load.blocks_total * self.info.block_size
        return pool_tokens - self._own.held_tokens - self._others.held_tokens

    @property
    def _has_free_row(self) -> bool:
        assert self.status is not None
        sequences = self._own.sequences + self._others.sequences
        return not self.status.queue and sequences < (self.status.rows or math.inf)

    def takes(self, weights: str, phase: Phase = "serving") -> bool:
        """True if it is in `phase`, with the `weights` of a request that has begun, if any."""
        return self.phase == phase and (not weights or self.info.weights in ("", weights))

    def serves(self, demand: Demand) -> bool:
        """True if the worker has the job's task, modalities and features, and takes its adapter."""
        has_task = demand.task in self.info.tasks
        if demand.modalities and not demand.modalities.issubset(self.info.modalities):
            return False
        if demand.features and not demand.features.issubset(self.info.features):
            return False
        return has_task and (demand.adapter is None or self.adapters is not None)

    def candidate(
        self, chain: Sequence[bytes], listed: Match, refusals: int, demand: Demand
    ) -> Candidate:
        """Describes the worker to the policy. `listed` is the index's match for `chain`."""
        own, others, status = self._own, self._others, self.status
        assert status is not None
        on_device = self.on_device(chain, listed)
        return Candidate(
            info=self.info,
            on_device=on_device,
            cached_tokens=max(listed.tokens, on_device),
            on_disk=listed.on_disk,
            pending_tokens=self.pending.tokens_of(chain),
            queued_tokens=self.queued_tokens,
            sequences=own.sequences + others.sequences,
            has_free_row=self._has_free_row,
            free_tokens=self._free_tokens,
            prefill_rate=status.load.prefill_rate,
            full_rate=self._full_rate,
            transfer_rate=status.load.transfer_rate,
            disk_rate=status.load.disk_rate,
            refusals=refusals,
            lacks_adapter=bool(demand.adapter and demand.adapter not in (self.adapters or ())),
        )

    def on_device(self, chain: Sequence[bytes], listed: Match) -> int:
        return max(listed.on_device, self.just_cached.tokens_of(chain))

    def add_work(self, work: Work, sign: int = 1) -> None:
        queued, sequences, held = self._own
        self._own = Work(queued + sign * work[0], sequences + sign * work[1], held + sign * work[2])
        self._peak = Work(*map(max, self._peak, self._own))

    def note_status(self, status: Status) -> None:
        if status.worker != self.id:
            self.status = None
            return
        self.status, load = status, status.load
        if status.role and status.role != self.info.role:
            self.info = replace(self.info, role=status.role)
        held_tokens = load.blocks_held * self.info.block_size
        total = Work(load.queued_tokens, load.running + load.waiting, held_tokens)
        self._others = Work(*(max(a - b, 0) for a, b in zip(total, self._peak, strict=True)))
        self._peak, self._full_rate = self._own, full_rate(load.rates)
        if (own := status.weights) and own != self.weights:
            self.weights, self.phase = own, own.phase
            changes = {"weights": own.weights, "fingerprint": own.fingerprint, "tower": own.tower}
            self.info = replace(self.info, **changes)
            self.on_weights()
