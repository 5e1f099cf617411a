"""Gives the policy what it needs to know, and books the work that it assigns."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from baton.proto.hashing import chain_hashes, chain_root
from baton.services.directory import Directory
from baton.services.router.errors import ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.member import Member, Work
from baton.services.router.policy import (
    Demand,
    Route,
    choose_route,
    prefix_matters,
    uncached_tokens,
)

# How long after its first token a prompt is still expected where it was sent.
INDEX_LAG_SECONDS = 1.0


@dataclass
class Prefix:
    """What is known about where one prompt is cached."""

    chains: dict[str, list[bytes]] = field(default_factory=dict)  # by fingerprint
    cached_tokens: dict[str, int] = field(default_factory=dict)  # by worker id

    def chain(self, member: Member) -> list[bytes]:
        return self.chains.get(member.info.fingerprint, [])

    def tokens_at(self, member: Member) -> int:
        listed = self.cached_tokens.get(member.info.id, 0)
        return max(listed, member.expected_tokens(self.chain(member)))


@dataclass(frozen=True)
class History:
    """What has gone wrong for a job so far."""

    lost_by: tuple[str, ...] = ()
    refused_by: tuple[Route, ...] = ()


class Booking:
    """One job's share of its workers' load, from routing until `release`."""

    def __init__(
        self, worker: Member, source: Member, chain: list[bytes], prefill: Work, decode: Work
    ) -> None:
        self.worker = worker
        self.source = source  # the worker itself, if it computes the prompt
        self.route = Route(worker.info.id, None if source is worker else source.info.id)
        self.prefilling = True
        self._chain, self._prefill, self._decode = chain, prefill, decode
        source.add_work(prefill)
        worker.add_work(decode)
        for member in {worker, source}:
            member.expect(chain)

    def prefilled(self) -> None:
        self._end_prefill()
        asyncio.get_running_loop().call_later(INDEX_LAG_SECONDS, self._stop_expecting)

    def release(self) -> None:
        self.worker.add_work(self._decode, -1)
        if self.prefilling:
            self._end_prefill()
            self._stop_expecting()

    def _end_prefill(self) -> None:
        self.prefilling = False
        self.source.add_work(self._prefill, -1)

    def _stop_expecting(self) -> None:
        for member in {self.worker, self.source}:
            member.stop_expecting(self._chain)


class Dispatcher:
    def __init__(self, fleet: Fleet, directory: Directory, local_prefill_below: int) -> None:
        self._fleet = fleet
        self._directory = directory
        self._local_prefill_below = local_prefill_below

    async def look_up(self, prompt: list[int]) -> Prefix:
        infos = [member.info for member in self._fleet.live()]
        if not prefix_matters(infos, self._local_prefill_below):
            return Prefix()
        fingerprints = {info.fingerprint for info in infos}
        chains = {each: chain_hashes(chain_root(each), prompt) for each in fingerprints}
        matches = await self._directory.matches(list(chains.values()))
        return Prefix(chains, {name: match.tokens for name, match in matches.items()})

    def book(self, demand: Demand, prefix: Prefix, history: History) -> Booking:
        refusals = Counter(
            name for route in history.refused_by for name in (route.worker, route.source)
        )
        candidates = {
            member.info.id: member.candidate(
                prefix.tokens_at(member), refusals.get(member.info.id, 0)
            )
            for member in self._fleet.live()
        }
        # A worker that lost the job may be failing and still look alive, so it is the last resort.
        trusted = [each for name, each in candidates.items() if name not in history.lost_by]
        below = self._local_prefill_below
        route = choose_route(demand, trusted, below) or choose_route(
            demand, list(candidates.values()), below
        )
        if route is None:
            length = demand.tokens + demand.new_tokens
            which = f" with a context of {length} tokens" if candidates else ""
            raise ServingError("unavailable", f"no worker{which} is available")
        if route in history.refused_by:
            raise ServingError("busy", "the workers' queues are full")

        worker = self._fleet.members[route.worker]
        source = self._fleet.members[route.source or route.worker]
        self._fleet.note_use(worker)
        self._fleet.note_use(source)
        prefill = Work(queued_tokens=uncached_tokens(demand, candidates[source.info.id]))
        decode = Work(
            sequences=demand.choices, held_tokens=uncached_tokens(demand, candidates[route.worker])
        )
        return Booking(worker, source, prefix.chain(worker), prefill, decode)
