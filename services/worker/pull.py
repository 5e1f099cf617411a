"""The receiving side of a hand-over: reserve blocks, ask a source to fill them, and go on."""

import logging
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from baton.engine.block_pool import BlockPool
from baton.engine.sequence import Sequence
from baton.proto.control import Ended, Generate, Output
from baton.proto.kv import Destination
from baton.proto.ranks import Arrived, Expect, Forget, Released
from baton.services.link import new_job_id

if TYPE_CHECKING:
    from baton.services.worker.worker import Job, Worker

_log = logging.getLogger(__name__)


@dataclass
class Quarantine:
    """Holds the blocks of an abandoned transfer until every rank knows that nobody writes them."""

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


class Pull:
    """Whatever goes wrong, the sequence goes on here from what has arrived."""

    def __init__(self, worker: "Worker", job: "Job", seq: Sequence, request: Generate) -> None:
        assert request.source is not None
        self._worker, self._job, self._seq = worker, job, seq
        self._request, self._source = request, request.source
        self._attempt = new_job_id()
        self._arrived: dict[int, int] = {}  # by rank
        self._first_outputs: list[Output] = []
        self._deadline: float | None = None

    def begin(self) -> None:
        seq, worker = self._seq, self._worker
        worker.pulls[self._attempt] = self
        blocks = seq.blocks[seq.computed // worker.engine.pool.block_size :]
        worker.ranks.tell(Expect(self._attempt, seq.computed, len(seq.tokens), blocks))

    def give_up(self) -> None:
        arrived = self._arrived_tokens
        self.close()
        next_tokens = None
        if self._has_tokens:
            outputs = [each for each in self._first_outputs if each.choice in self._job.open]
            next_tokens = {each.choice: each.tokens[0] for each in outputs}
        self._worker.engine.roster.stop_receiving(self._seq, arrived, next_tokens)

    def close(self) -> None:
        """Stops the transfer, at whatever stage. The sequence must still hold its blocks."""
        worker, pool, arrived = self._worker, self._worker.engine.pool, self._arrived_tokens
        if worker.pulls.pop(self._attempt, None) is None:
            return
        if arrived < len(self._seq.tokens):
            blocks = self._seq.blocks[arrived // pool.block_size :]
            pool.hold(blocks)
            worker.quarantines[self._attempt] = Quarantine(pool, set(blocks), worker.size)
        worker.ranks.tell(Forget(self._attempt))
        worker.network.cancel_fetch(self._source, self._attempt)

    def note_arrival(self, arrived: Arrived) -> None:
        was_ready = len(self._arrived) == self._worker.size
        self._arrived[arrived.rank] = arrived.end
        if not was_ready and len(self._arrived) == self._worker.size:
            self._fetch()
        if self._deadline is not None:
            self._deadline = time.monotonic() + self._worker.peer_timeout
        self._finish_if_complete()

    def note_reply(self, reply: Output | Ended) -> None:
        if isinstance(reply, Output):
            self._note_output(reply)
        elif reply.error == "busy":
            self._worker.end(self._job, "busy", reply.message)
        elif reply.error or not self._has_tokens:
            self._fail(reply.message or "it ended without a token")
        else:  # the last of the KV is on its way
            self._deadline = time.monotonic() + self._worker.peer_timeout

    def check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            self._fail("the KV that it sent has not arrived")

    @property
    def _arrived_tokens(self) -> int:
        ready = len(self._arrived) == self._worker.size
        return min(self._arrived.values()) if ready else self._seq.computed

    @property
    def _has_tokens(self) -> bool:
        return len(self._first_outputs) == len(self._request.choices)

    def _fetch(self) -> None:
        worker = self._worker
        here = Destination(
            worker.ranks.endpoints, self._seq.computed, worker.fingerprint, worker.layout
        )
        request = replace(self._request, job=self._attempt, source=None, destination=here)
        worker.network.fetch(self._source, request, worker.inbox.put)

    def _note_output(self, output: Output) -> None:
        expected = self._request.choices[len(self._first_outputs) :][:1]
        vocabulary = range(self._worker.engine.model.spec.vocab_size)
        if (
            (output.choice,) != expected
            or len(output.tokens) != 1
            or output.tokens[0] not in vocabulary
        ):
            self._fail("it sent a token that was not asked for")
            return
        output.job = self._job.id
        self._first_outputs.append(output)
        if self._has_tokens:  # all or none, so that the choices can still be drawn together here
            self._worker.emit(self._first_outputs)
            self._finish_if_complete()

    def _finish_if_complete(self) -> None:
        if self._job.open and self._has_tokens and self._arrived_tokens == len(self._seq.tokens):
            self.give_up()

    def _fail(self, why: str) -> None:
        _log.warning("computing a prompt here, because its hand-over failed: %s", why)
        self.give_up()
