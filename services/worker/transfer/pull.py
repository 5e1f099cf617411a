"""The receiving side of a transfer: reserve blocks, ask another worker to fill them, and go on."""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from baton.engine.cache.block_pool import BlockPool
from baton.engine.scheduling.sequence import Sequence
from baton.proto.control import Ended, Generate, Lend, Output
from baton.proto.kv import Destination
from baton.proto.ranks import Arrived, Expect, Forget, Released
from baton.services.common.link import new_job_id

if TYPE_CHECKING:
    from baton.services.worker.job import Job
    from baton.services.worker.worker import Worker

_log = logging.getLogger(__name__)


@dataclass
class Quarantine:
    """Holds the blocks of an abandoned transfer until every rank knows that nobody writes them."""

    group: int
    pool: BlockPool
    blocks: set[int]
    ranks: int
    unsafe: dict[int, list[int]] = field(default_factory=dict)  # by rank

    def update(self, released: Released) -> None:
        self.unsafe[released.rank] = released.unsafe
        if len(self.unsafe) == self.ranks:
            safe = self.blocks.difference(*self.unsafe.values())
            self.pool.release(sorted(safe))
            self.blocks -= safe


class Pull(ABC):
    """Of the KV before token `end`. Whatever goes wrong, the sequence goes on from what arrived."""

    computes: bool

    def __init__(self, worker: "Worker", seq: Sequence, source: str, end: int) -> None:
        self._worker, self._seq, self.source, self._end = worker, seq, source, end
        self.begun = False
        self.intact: bool | None = None  # whether all checksums so far have matched

    def begin(self) -> None:
        seq, worker, cache = self._seq, self._worker, self._worker.cache
        self._attempt = new_job_id() // len(cache.groups) * len(cache.groups)
        self._deadline: float | None = None  # once the source has said that it sent everything
        worker.pulls[self._attempt], self.begun = self, True
        self._starts = cache.transfer_starts(seq.num_computed_tokens, self._end)
        self._is_all_or_nothing = cache.is_all_or_nothing(seq.num_computed_tokens, self._end)
        # By cache group and rank. This process's own rank need not confirm that it expects them.
        self._arrivals = [{0: start} for start in self._starts]
        for group, start in zip(cache.groups, self._starts, strict=True):
            blocks = group.blocks_between(seq.block_table, start, self._end)
            job = self._attempt + group.index
            worker.tell_ranks(Expect(job, start, self._end, blocks, group.index))
        self._fetch_if_expected()

    def give_up(self) -> None:
        self.close()
        self._resume()

    def close(self) -> None:
        """Stops the transfer, at whatever stage. The sequence must still hold its blocks."""
        worker = self._worker
        if not self.begun or worker.pulls.pop(self._attempt, None) is None:
            return
        for group, arrived in zip(worker.cache.groups, self._group_ends, strict=True):
            if arrived < self._end:
                blocks = group.blocks_between(self._seq.block_table, arrived, self._end)
                group.pool.hold(blocks)
                job = self._attempt + group.index
                worker.quarantines[job] = Quarantine(
                    group.index, group.pool, set(blocks), worker.size
                )
                worker.tell_ranks(Forget(job))
        if not self._is_complete():
            worker.network.cancel_fetch(self.source, self._attempt)

    def note_arrival(self, arrived: Arrived) -> None:
        by_rank = self._arrivals[arrived.job - self._attempt]
        is_new, by_rank[arrived.rank] = arrived.rank not in by_rank, arrived.end
        self.intact = self.intact if arrived.intact is None else arrived.intact
        if self.intact is False:
            self._fail("its checksum does not match")
        elif self._is_complete():
            self.give_up()
        elif is_new:
            self._fetch_if_expected()
        elif self._deadline is not None:
            self._await_rest()

    def check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            self._fail("the KV that it sent has not arrived")

    @abstractmethod
    def note_reply(self, reply: Output | Ended) -> None: ...

    @abstractmethod
    def _request(self, here: Destination) -> Generate | Lend: ...

    @abstractmethod
    def _is_complete(self) -> bool: ...

    @abstractmethod
    def _resume(self) -> None: ...

    @property
    def _expected(self) -> bool:
        return all(len(by_rank) == self._worker.size for by_rank in self._arrivals)

    @property
    def _group_ends(self) -> list[int]:
        return [min(each.values()) for each in self._arrivals] if self._expected else self._starts

    @property
    def _arrived(self) -> int:
        """The number of tokens that the sequence could go on from."""
        end = min(self._group_ends)
        return self._seq.num_computed_tokens if self._is_all_or_nothing and end < self._end else end

    def _fetch_if_expected(self) -> None:
        worker = self._worker
        if self._expected and not self._is_complete():
            ranks = worker.ranks.endpoints
            here = Destination(ranks, self._arrived, worker.fingerprint, worker.layout)
            worker.network.fetch(self.source, self._request(here), worker.inbox.put)

    def _await_rest(self) -> None:
        self._deadline = time.monotonic() + self._worker.peer_timeout

    def _fail(self, why: str) -> None:
        _log.warning("computing a prompt here, because KV from %s failed: %s", self.source, why)
        self.give_up()


class HandOver(Pull):
    """The source computes the prompt and draws the first tokens."""

    computes = True

    def __init__(self, worker: "Worker", job: "Job", seq: Sequence, request: Generate) -> None:
        assert request.source is not None
        super().__init__(worker, seq, request.source, len(seq.tokens))
        self._job, self._generate = job, request
        self._first_outputs: list[Output] = []

    def note_reply(self, reply: Output | Ended) -> None:
        if isinstance(reply, Output):
            self._note_output(reply)
        elif reply.error == "busy":
            self._worker.end(self._job, "busy", reply.message)
        elif reply.error or not self._has_tokens:
            self._fail(_reason(reply) or "it ended without a token")
        else:
            self._await_rest()

    @property
    def _has_tokens(self) -> bool:
        return len(self._first_outputs) == len(self._generate.choices)

    def _note_output(self, output: Output) -> None:
        expected = self._generate.choices[len(self._first_outputs) :][:1]
        known = range(self._worker.engine.model.spec.vocab_size)
        if (output.choice,) != expected or len(output.tokens) != 1 or output.tokens[0] not in known:
            self._fail("it sent a token that was not asked for")
            return
        output.job = self._job.id
        self._first_outputs.append(output)
        if self._has_tokens:  # all or none, so that the choices can still be drawn together here
            seq, first = self._seq, self._first_outputs[0]
            first.stages, seq.stages = seq.stages | (first.stages or {}), {}
            seq.stage_start = time.monotonic()
            self._worker.emit(self._first_outputs)
            if self._job.open and self._is_complete():
                self.give_up()

    def _request(self, here: Destination) -> Generate:
        here = replace(here, checksum=self._generate.checksum)
        fetch = replace(self._generate, max_queue_seconds=self._job.queue_seconds_left)
        return replace(fetch, job=self._attempt, source=None, destination=here)

    def _is_complete(self) -> bool:
        return self._has_tokens and self._arrived == self._end

    def _resume(self) -> None:
        next_tokens = None
        if self._has_tokens:
            outputs = [each for each in self._first_outputs if each.choice in self._job.open]
            next_tokens = {each.choice: each.tokens[0] for each in outputs}
        self._worker.engine.queues.stop_receiving(self._seq, self._arrived, next_tokens)


class Borrow(Pull):
    """The source sends what it has of the tokens: a cached prefix, or a request that is moving."""

    computes = False

    def __init__(self, worker: "Worker", seq: Sequence, source: str) -> None:
        super().__init__(worker, seq, source, len(seq.tokens) - 1)
        self._promised, self._asked_again = self._end, False

    def note_reply(self, reply: Output | Ended) -> None:
        if isinstance(reply, Output) or reply.error:
            self._fail(_reason(reply) if isinstance(reply, Ended) else "it sent a token")
            return
        self._promised = min(reply.sent_tokens, self._end)
        self._await_rest()
        if self._is_complete():
            self.give_up()
        elif self._is_all_or_nothing and self._promised < self._end:
            self._ask_for_less()

    def _ask_for_less(self) -> None:
        """Asks again for the shorter prefix that the source has, which needs other tokens sent."""
        if self._asked_again:
            self.give_up()
        else:
            self.close()
            self._end, self._asked_again = self._promised, True
            self.begin()

    def _request(self, here: Destination) -> Lend:
        return Lend(self._attempt, self._seq.tokens[: self._end], here, self._seq.params.scope)

    def _is_complete(self) -> bool:
        return self._arrived >= self._promised

    def _resume(self) -> None:
        self._worker.borrowed_tokens += self._arrived - self._seq.num_computed_tokens
        self._seq.cached_tokens = self._arrived
        self._worker.engine.queues.stop_receiving(self._seq, self._arrived, None)


def _reason(ended: Ended) -> str:
    """For the log. What is wrong with a request may quote it, as a grammar's error does."""
    return "invalid" if ended.error == "invalid" else ended.message
