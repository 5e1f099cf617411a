"""One worker as a gateway knows it: its last status, and what has been sent there since."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from baton.proto.control import Load, Status
from baton.proto.directory import WorkerInfo
from baton.proto.hashing import HASH_TOKENS
from baton.services.link import WorkerLink
from baton.services.router.policy import Candidate


@dataclass(frozen=True)
class WorkerView:
    info: WorkerInfo
    state: str  # ready, stalled, stopping or unreachable
    load: Load


class Work(NamedTuple):
    queued_tokens: int = 0
    sequences: int = 0
    held_tokens: int = 0


class Member:
    def __init__(self, info: WorkerInfo, peer_timeout: float) -> None:
        self.info = info
        self.link = WorkerLink(info.address, peer_timeout)
        # A status is up to a ping old, which is too old for a burst. So it is used only for the
        # work of other gateways: what it shows beyond this gateway's own work at that moment.
        self._own = Work()
        self._others = Work()
        self._counted: Status | None = None
        self._expected: Counter[bytes] = Counter()

    @property
    def status(self) -> Status | None:
        """The last one, unless another incarnation now answers at this address."""
        status = self.link.status
        return status if status is not None and status.worker == self.info.id else None

    @property
    def alive(self) -> bool:
        return self.link.alive and self.status is not None

    @property
    def gone(self) -> bool:
        return self.link.silent or self.status is not self.link.status

    def view(self) -> WorkerView:
        status = self.status
        if status is not None and not self.link.silent:
            return WorkerView(self.info, status.state, status.load)
        # Old counters are still true. Old gauges are not.
        load = replace(
            status.load if status else Load(), running=0, waiting=0, queued_tokens=0, blocks_held=0
        )
        return WorkerView(self.info, "unreachable", load)

    def candidate(self, cached_tokens: int, refusals: int) -> Candidate:
        self._count_status()
        own, others = self._own, self._others
        pool_tokens = self._counted.load.blocks_total * self.info.block_size if self._counted else 0
        return Candidate(
            info=self.info,
            cached_tokens=cached_tokens,
            queued_tokens=own.queued_tokens + others.queued_tokens,
            sequences=own.sequences + others.sequences,
            free_tokens=pool_tokens - own.held_tokens - others.held_tokens,
            refusals=refusals,
        )

    def add_work(self, work: Work, sign: int = 1) -> None:
        self._count_status()
        self._own = Work(*(own + sign * more for own, more in zip(self._own, work, strict=True)))

    def expect(self, chain: list[bytes]) -> None:
        """Count on this worker having a prefix that the index cannot show yet."""
        self._expected.update(chain)

    def stop_expecting(self, chain: list[bytes]) -> None:
        for digest in chain:
            if (count := self._expected.pop(digest)) > 1:
                self._expected[digest] = count - 1

    def expected_tokens(self, chain: list[bytes]) -> int:
        if not chain or chain[0] not in self._expected:
            return 0
        return HASH_TOKENS * bisect_left(chain, True, key=lambda each: each not in self._expected)

    def _count_status(self) -> None:
        # This runs before each change to `_own`, so `_own` is as it was when the status came.
        status = self.link.status
        if status is None or status is self._counted:
            return
        self._counted, load = status, status.load
        held_tokens = load.blocks_held * self.info.block_size
        total = Work(load.queued_tokens, load.running + load.waiting, held_tokens)
        self._others = Work(*(max(a - b, 0) for a, b in zip(total, self._own, strict=True)))
