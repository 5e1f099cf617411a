"""Gives the policy what it needs to know, and books the work that it assigns."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from baton.proto.hashing import HASH_TOKENS, chain_hashes, chain_root
from baton.services.directory import Directory, Match
from baton.services.router.costs import Demand
from baton.services.router.errors import ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.member import Member, Work
from baton.services.router.policy import Policy, Route, choose_refuge

SHORTLIST = 6
AFTER_FIRST_TOKEN_SECONDS = 0.002

_NO_MATCH = Match()


@dataclass
class Prefix:
    """What is known about where one prompt is cached."""

    chains: dict[str, list[bytes]] = field(default_factory=dict)  # by fingerprint
    matches: dict[str, Match] = field(default_factory=dict)  # by worker id, longest first

    def chain(self, member: Member) -> list[bytes]:
        return self.chains.get(member.info.fingerprint, [])

    def match(self, member: Member) -> Match:
        return self.matches.get(member.id, _NO_MATCH)


@dataclass(frozen=True)
class History:
    """What has gone wrong for a job so far."""

    lost_by: tuple[str, ...] = ()
    refused_by: tuple[Route, ...] = ()
    fruitless: int = 0  # the last losses, of attempts that got nowhere


class Booking:
    """One job's share of its workers' load, from routing until `release`."""

    def __init__(
        self, route: Route, members: dict[str, Member], demand: Demand, prefix: Prefix
    ) -> None:
        self.route, self.worker = route, members[route.worker]
        self.source = members[route.source or route.worker]  # it computes the prompt
        self.lender = members[route.lender] if route.lender else None
        self.prefilling = True
        self._chain = prefix.chain(self.worker)
        new_tokens = demand.tokens - self.worker.on_device(self._chain, prefix.match(self.worker))
        self._decode = Work(sequences=demand.choices, held_tokens=new_tokens)
        self._prefill = Work(queued_tokens=route.computed_tokens)
        self.source.add_work(self._prefill)
        self.worker.add_work(self._decode)
        self.worker.backlog.add(self, demand.priority, time.monotonic())

    def sent(self) -> None:
        """This takes time in proportion to the prompt, so it waits until the job has left."""
        self.source.coming.add(self._chain)

    def prefilled(self) -> None:
        self._end_prefill()
        self.worker.backlog.note_start(self.worker.sequences)
        asyncio.get_running_loop().call_later(AFTER_FIRST_TOKEN_SECONDS, self._note_cached)

    def answered(self, prompt: list[int], output: Sequence[int]) -> None:
        """A chat's next turn may come before the index shows this answer."""
        if (chain := self._chain) and len(output) > 1:
            # The last token was never fed, so it has no KV.
            rest = [*prompt[len(chain) * HASH_TOKENS :], *output[:-1]]
            self.worker.fresh.add_briefly(chain + chain_hashes(chain[-1], rest))

    def release(self) -> None:
        self.worker.add_work(self._decode, -1)
        if self.prefilling:
            self._end_prefill()
            self.source.coming.remove(self._chain)

    def _end_prefill(self) -> None:
        self.prefilling = False
        self.source.add_work(self._prefill, -1)
        self.worker.backlog.remove(self, time.monotonic())

    def _note_cached(self) -> None:
        self.source.coming.remove(self._chain)
        for member in {self.worker, self.source}:
            member.fresh.add_briefly(self._chain)


class Dispatcher:
    def __init__(
        self, fleet: Fleet, directory: Directory, policy: Policy, max_queue_seconds: float
    ) -> None:
        self._fleet, self._directory, self._policy = fleet, directory, policy
        self._max_queue_seconds = max_queue_seconds

    async def look_up(self, prompt: list[int], salt: str) -> Prefix:
        if len(self._fleet.members) < 2 or not self._policy.uses_prefixes:
            return Prefix()
        fingerprints = {next(iter(kind.values())).info.fingerprint for kind in self._fleet.kinds}
        chains = {each: chain_hashes(chain_root(each, salt), prompt) for each in fingerprints}
        return Prefix(chains, await self._directory.matches(list(chains.values())))

    def book(self, demand: Demand, prefix: Prefix, history: History) -> Booking:
        refusals = Counter(
            name for route in history.refused_by for name in (route.worker, route.source)
        )
        # A request that has been let in is seen through, however long the queues are.
        limit, now = 0 if history.lost_by else self._max_queue_seconds, time.monotonic()

        def is_full(member: Member) -> bool:
            return limit > 0 and member.backlog.exceeds(limit, demand.priority, now)

        def choose(members: list[Member]) -> Route | None:
            candidates = [
                m.candidate(prefix.chain(m), prefix.match(m), refusals[m.id] + is_full(m))
                for m in members
            ]
            return self._policy.choose(demand, candidates)

        kinds = [
            _shortlist(kind, prefix) if self._policy.uses_prefixes else kind.values()
            for kind in self._fleet.kinds
        ]
        # A worker that lost the job may be failing and still look alive, so it is the last resort.
        trusted = [m for kind in kinds for m in kind if m.alive and m.id not in history.lost_by]
        route = choose(trusted) or choose(self._fleet.live())
        if route is None:
            length = demand.tokens + demand.new_tokens
            which = f" with a context of {length} tokens" if self._fleet.live() else ""
            raise ServingError("unavailable", f"no worker{which} is available")
        if route in history.refused_by or is_full(self._fleet.members[route.worker]):
            raise ServingError("busy", "the workers' queues are full")
        self._policy.note(route)
        return Booking(route, self._fleet.members, demand, prefix)

    def book_move(self, demand: Demand, prefix: Prefix, old: Member) -> Booking | None:
        candidates = [member.candidate([], _NO_MATCH, 0) for member in self._fleet.live()]
        route = choose_refuge(demand, old.info, candidates)
        return Booking(route, self._fleet.members, demand, prefix) if route else None


def _shortlist(kind: dict[str, Member], prefix: Prefix) -> list[Member]:
    """Of many like workers: those with most of the prefix, and a few others for their load."""
    members = list(kind.values())
    if len(members) <= 3 * SHORTLIST:
        return members
    holders = [kind[name] for name in islice(filter(kind.__contains__, prefix.matches), SHORTLIST)]
    least = prefix.match(holders[-1]).tokens if len(holders) == SHORTLIST else 0
    for digest in prefix.chain(members[0])[least // HASH_TOKENS :][:1]:
        unlisted = [m for m in members if digest in m.coming.counts or digest in m.fresh.counts]
        holders += unlisted[:SHORTLIST]
    return holders + random.sample(members, SHORTLIST)
