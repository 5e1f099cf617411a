"""What a gateway counts against the workers of one job."""

import asyncio
import time
from collections.abc import Sequence

from baton.services.router.costs import Demand
from baton.services.router.history import Admission
from baton.services.router.member import Member, Work
from baton.services.router.policy import Route
from baton.services.router.prefixes import Prefix

# Noting a long prompt as cached takes a while, so it waits until a hand-over is well past.
AFTER_FIRST_TOKEN_SECONDS = 0.05


class Booking:
    """One job's share of its workers' load, from routing until `release`."""

    def __init__(
        self,
        route: Route,
        members: dict[str, Member],
        demand: Demand,
        prefix: Prefix,
        request: Admission,
    ) -> None:
        self.route, self.worker = route, members[route.worker]
        self.source = members[route.source or route.worker]  # it computes the prompt
        self.lender = members[route.lender] if route.lender else None
        self.prefilling, self.new_tokens = True, demand.new_tokens
        self._prefix, self._request = prefix, request
        self._coming: list[bytes] = []
        held = self.worker.on_device(prefix.chain(self.worker), prefix.match(self.worker))
        self._decode = Work(sequences=demand.choices, held_tokens=demand.tokens - held)
        self._prefill = Work(queued_tokens=route.computed_tokens)
        self.source.add_work(self._prefill)
        self.worker.add_work(self._decode)
        self.worker.backlog.add(self, demand.priority, time.monotonic())
        request.computing[self.source] += 1
        request.computing[self.worker] += 1

    @property
    def at_risk(self) -> set[str]:
        """The workers that the job could crash."""
        return {self.worker.id, self.source.id} if self.prefilling else {self.worker.id}

    def sent(self) -> None:
        """This takes time in proportion to the prompt, so call it after sending the job."""
        self._coming = self._prefix.hash(self.worker.info.fingerprint)
        self.source.coming.add(self._coming)

    def prefilled(self) -> None:
        self._end_prefill()
        self.worker.backlog.note_start(self.worker.sequences)
        asyncio.get_running_loop().call_later(AFTER_FIRST_TOKEN_SECONDS, self._note_cached)

    def answered(self, output: Sequence[int]) -> list[bytes]:
        """A chat's next turn may come before the index shows this answer. Gives its chain."""
        self._note_cached()
        # The last token was never fed, so it has no KV.
        chain = self._prefix.chain_with(self.worker, output[:-1]) if len(output) > 1 else []
        self.worker.fresh.add_briefly(chain)
        return chain

    def release(self) -> None:
        self.worker.add_work(self._decode, -1)
        self._request.computing[self.worker] -= 1
        if self.prefilling:
            self._end_prefill()
            self.source.coming.remove(self._coming)

    def _end_prefill(self) -> None:
        self.prefilling = False
        self.source.add_work(self._prefill, -1)
        self._request.computing[self.source] -= 1
        self.worker.backlog.remove(self, time.monotonic())

    def _note_cached(self) -> None:
        if not self.prefilling:
            chain, self._coming = self._coming, []
            self.source.coming.remove(chain)
            for member in {self.worker, self.source}:
                member.fresh.add_briefly(chain)
