"""Accounts for a routed job in the gateway's view of its workers."""

import asyncio
import time
from collections.abc import Sequence

from baton.services.router.costs import Demand
from baton.services.router.history import Admission
from baton.services.router.policy import Route
from baton.services.router.prefix_lookup import PrefixLookup
from baton.services.router.worker_view import Work, WorkerView

# Recording a long prompt as cached takes a while, so it waits until the hand-over is done.
AFTER_FIRST_TOKEN_SECONDS = 0.05


class Assignment:
    """Counts one job towards its workers' load, from routing until `release`."""

    def __init__(
        self,
        route: Route,
        workers: dict[str, WorkerView],
        demand: Demand,
        prefix: PrefixLookup,
        request: Admission,
    ) -> None:
        self.route, self.worker = route, workers[route.worker]
        self.source = workers[route.source or route.worker]  # the worker that computes the prompt
        self.lender = workers[route.lender] if route.lender else None
        self.prefilling, self.new_tokens = True, demand.new_tokens
        self._prefix, self._request = prefix, request
        self._pending: list[bytes] = []
        held = self.worker.on_device(prefix.chain(self.worker), prefix.match(self.worker))
        self._decode = Work(sequences=demand.choices, held_tokens=demand.tokens - held)
        self._prefill = Work(queued_tokens=route.computed_tokens + demand.packed_tokens)
        self.source.add_work(self._prefill)
        self.worker.add_work(self._decode)
        self.worker.queue_delay.add(self, demand.priority, time.monotonic())
        request.computing[self.source] += 1
        request.computing[self.worker] += 1

    @property
    def at_risk(self) -> set[str]:
        """The workers that the job could crash."""
        return {self.worker.id, self.source.id} if self.prefilling else {self.worker.id}

    def sent(self) -> None:
        """Marks the prompt as pending at its source. Hashing is slow, so call it after sending."""
        self._pending = self._prefix.hash(self.worker.info.fingerprint)
        self.source.pending.add(self._pending)

    def prefilled(self) -> None:
        """Records the job's first token, from which on the prompt no longer loads its source."""
        self._end_prefill()
        self.worker.queue_delay.note_start(self.worker.sequences)
        asyncio.get_running_loop().call_later(AFTER_FIRST_TOKEN_SECONDS, self._note_cached)

    def answered(self, output: Sequence[int]) -> list[bytes]:
        """Marks the prompt and `output` as cached at the worker, and returns their hash chain.

        A chat's next turn may arrive before the index lists this answer.
        """
        self._note_cached()
        # The last token never went through the model, so it has no KV.
        chain = self._prefix.chain_with(self.worker, output[:-1]) if len(output) > 1 else []
        self.worker.just_cached.add_briefly(chain)
        return chain

    def release(self) -> None:
        self.worker.add_work(self._decode, -1)
        self._request.computing[self.worker] -= 1
        if self.prefilling:
            self._end_prefill()
            self.source.pending.remove(self._pending)

    def _end_prefill(self) -> None:
        self.prefilling = False
        self.source.add_work(self._prefill, -1)
        self._request.computing[self.source] -= 1
        self.worker.queue_delay.remove(self, time.monotonic())

    def _note_cached(self) -> None:
        if not self.prefilling:
            chain, self._pending = self._pending, []
            self.source.pending.remove(chain)
            for worker in {self.worker, self.source}:
                worker.just_cached.add_briefly(chain)
