"""The receiving side of a transfer: ask another worker to fill a sequence's reserved blocks."""

import logging
import time
from abc import ABC, abstractmethod
from typing import Protocol

from baton.engine.scheduling.queues import RequestQueues
from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Ended, Generate, Lend, Output
from baton.proto.kv import Destination
from baton.proto.ranks import Arrived, Expect, Forget, Released
from baton.services.common.link import new_job_id
from baton.services.worker.transfer.local import LocalKv
from baton.services.worker.transfer.quarantine import Quarantine

_log = logging.getLogger(__name__)


class Peers(Protocol):
    """Runs jobs on other workers. Their replies must come back through `Pulls.on_reply`."""

    def fetch(self, address: str, request: Generate | Lend) -> None: ...

    def cancel_fetch(self, address: str, job: int) -> None: ...


class Pulls:
    """A worker's running pulls, and the quarantines that abandoned ones have left."""

    def __init__(self, local: LocalKv, queues: RequestQueues, peers: Peers, timeout: float) -> None:
        self.local, self.queues, self.peers, self.timeout = local, queues, peers, timeout
        self.running: dict[int, Pull] = {}  # by the id of the job on the source
        self.quarantines: dict[int, Quarantine] = {}  # by the id of a cache group's transfer
        self.bytes_received = self.borrowed_tokens = 0

    @property
    def num_quarantined_blocks(self) -> int:
        counts = [0] * len(self.local.cache.groups)
        for quarantine in self.quarantines.values():
            counts[quarantine.group] += len(quarantine.blocks)
        return self.local.cache.num_whole_blocks(counts)

    def on_reply(self, reply: Output | Ended) -> None:
        if pull := self.running.get(reply.job):
            pull.on_reply(reply)

    def on_arrived(self, arrived: Arrived) -> None:
        self.bytes_received += arrived.size
        if pull := self.running.get(self.local.job_of(arrived.job)):
            pull.on_arrived(arrived)

    def on_released(self, released: Released) -> None:
        if quarantine := self.quarantines.get(released.job):
            quarantine.update(released)
            if not quarantine.blocks:
                del self.quarantines[released.job]


class Pull(ABC):
    """Gets a sequence's KV, up to token `end`, from the worker at `source`.

    The engine calls `begin` once it has reserved the blocks. Whatever goes wrong, the sequence
    then continues from the tokens that have arrived, and computes the rest here.
    """

    computes: bool  # True if the source computes the prompt, and so may queue it

    def __init__(self, pulls: Pulls, seq: Sequence, source: str, end: int) -> None:
        self._pulls, self._local = pulls, pulls.local
        self._seq, self._source, self._end = seq, source, end
        self.begun = False
        self.intact: bool | None = None  # True if every checksum has matched; None if none came

    def begin(self) -> None:
        """Tells the ranks to expect the KV. The source is asked once they have all confirmed."""
        seq, cache = self._seq, self._local.cache
        self._id = self._local.job_of(new_job_id())
        self._deadline: float | None = None  # set once the source says that it has sent everything
        self._pulls.running[self._id], self.begun = self, True
        self._starts = cache.transfers.starts(seq.num_computed_tokens, self._end)
        self._is_all_or_nothing = cache.transfers.is_all_or_nothing(
            seq.num_computed_tokens, self._end
        )
        # The end of what has arrived, by cache group and rank. Rank 0 is in this process, and so
        # need not confirm.
        self._arrivals = [{0: start} for start in self._starts]
        for group, start in zip(cache.groups, self._starts, strict=True):
            blocks = group.blocks_between(seq.block_table, start, self._end)
            transfer = self._id + group.index
            self._local.execute(Expect(transfer, start, self._end, blocks, group.index))
        self._fetch_if_ranks_ready()

    def give_up(self) -> None:
        """Ends the transfer, complete or not, and lets the sequence run."""
        self.close()
        self._resume()

    def close(self) -> None:
        """Stops the transfer at any stage. Call it while the sequence still holds its blocks."""
        local, pulls = self._local, self._pulls
        if not self.begun or pulls.running.pop(self._id, None) is None:
            return
        for group, arrived in zip(local.cache.groups, self._group_ends, strict=True):
            if arrived < self._end:
                blocks = group.blocks_between(self._seq.block_table, arrived, self._end)
                group.pool.hold(blocks)
                transfer = self._id + group.index
                pulls.quarantines[transfer] = Quarantine(
                    group.index, group.pool, set(blocks), len(local.endpoints)
                )
                local.execute(Forget(transfer))
        if not self._is_complete():
            pulls.peers.cancel_fetch(self._source, self._id)

    def on_arrived(self, arrived: Arrived) -> None:
        by_rank = self._arrivals[arrived.job - self._id]
        is_confirmation, by_rank[arrived.rank] = arrived.rank not in by_rank, arrived.end
        self.intact = self.intact if arrived.intact is None else arrived.intact
        if self.intact is False:
            self._fail("its checksum does not match")
        elif self._is_complete():
            self.give_up()
        elif is_confirmation:
            self._fetch_if_ranks_ready()
        elif self._deadline is not None:
            self._restart_deadline()

    def check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            self._fail("the KV that it sent has not arrived")

    @abstractmethod
    def on_reply(self, reply: Output | Ended) -> None:
        """Handles a message from the source about the job that `_request` made."""

    @abstractmethod
    def _request(self, destination: Destination) -> Generate | Lend:
        """The job to send to the source."""

    @abstractmethod
    def _is_complete(self) -> bool:
        """True if nothing more is expected from the source."""

    @abstractmethod
    def _resume(self) -> None:
        """Hands the sequence back to the scheduler, with what has arrived."""

    @property
    def _ranks_ready(self) -> bool:
        return all(len(by_rank) == len(self._local.endpoints) for by_rank in self._arrivals)

    @property
    def _group_ends(self) -> list[int]:
        """For each cache group, the end of the tokens that every rank has."""
        if not self._ranks_ready:
            return self._starts
        return [min(by_rank.values()) for by_rank in self._arrivals]

    @property
    def _num_usable_tokens(self) -> int:
        """The number of tokens that the sequence could continue from now."""
        end = min(self._group_ends)
        return self._seq.num_computed_tokens if self._is_all_or_nothing and end < self._end else end

    def _fetch_if_ranks_ready(self) -> None:
        if self._ranks_ready and not self._is_complete():
            local, start = self._local, self._num_usable_tokens
            destination = Destination(local.endpoints, start, local.fingerprint, local.layout)
            self._pulls.peers.fetch(self._source, self._request(destination))

    def _restart_deadline(self) -> None:
        self._deadline = time.monotonic() + self._pulls.timeout

    def _fail(self, why: str) -> None:
        _log.warning("computing a prompt here, because KV from %s failed: %s", self._source, why)
        self.give_up()


def loggable_reason(ended: Ended) -> str:
    """Why a source failed. An "invalid" message is left out, because it may quote the request."""
    return "invalid" if ended.error == "invalid" else ended.message
