"""Gives the policy what it needs to know, and books the work that it assigns."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from baton.proto.hashing import HASH_TOKENS, chain_hashes, chain_root
from baton.services.directory import Directory, Match
from baton.services.router.costs import Candidate, Demand
from baton.services.router.errors import ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.member import Member, Work
from baton.services.router.policy import Policy, Route

SHORTLIST = 6

_NO_MATCH = Match()


@dataclass
class Prefix:
    """What is known about where one prompt is cached."""

    chains: dict[str, list[bytes]] = field(default_factory=dict)  # by fingerprint
    matches: dict[str, Match] = field(default_factory=dict)  # by worker id

    def chain(self, member: Member) -> list[bytes]:
        return self.chains.get(member.info.fingerprint, [])

    def match(self, member: Member) -> Match:
        return self.matches.get(member.info.id, _NO_MATCH)


@dataclass(frozen=True)
class History:
    """What has gone wrong for a job so far."""

    lost_by: tuple[str, ...] = ()
    refused_by: tuple[Route, ...] = ()
    fruitless: int = 0  # the last losses, of attempts that got nowhere


class Booking:
    """One job's share of its workers' load, from routing until `release`."""

    def __init__(
        self, route: Route, members: dict[str, Member], chain: list[bytes], decode: Work
    ) -> None:
        self.route, self.worker = route, members[route.worker]
        self.source = members[route.source or route.worker]  # it computes the prompt
        self.lender = members[route.lender] if route.lender else None
        self.prefilling = True
        self._chain, self._decode = chain, decode
        self._prefill = Work(queued_tokens=route.computed_tokens)
        self.source.add_work(self._prefill)
        self.worker.add_work(decode)
        self.source.coming.add(chain)

    def prefilled(self) -> None:
        self._end_prefill()
        for member in {self.worker, self.source}:
            member.fresh.add_briefly(self._chain)

    def answered(self, prompt: list[int], output: Sequence[int]) -> None:
        """A chat's next turn may come before the index shows this answer."""
        if chain := self._chain:
            # The last token was never fed, so it has no KV.
            rest = [*prompt[len(chain) * HASH_TOKENS :], *output[:-1]]
            self.worker.fresh.add_briefly(chain + chain_hashes(chain[-1], rest))

    def release(self) -> None:
        self.worker.add_work(self._decode, -1)
        if self.prefilling:
            self._end_prefill()

    def _end_prefill(self) -> None:
        self.prefilling = False
        self.source.add_work(self._prefill, -1)
        self.source.coming.remove(self._chain)


class Dispatcher:
    def __init__(self, fleet: Fleet, directory: Directory, policy: Policy) -> None:
        self._fleet, self._directory, self._policy = fleet, directory, policy

    async def look_up(self, prompt: list[int]) -> Prefix:
        if len(self._fleet.members) < 2 or not self._policy.uses_prefixes:
            return Prefix()
        fingerprints = {kind[0].info.fingerprint for kind in self._fleet.kinds}
        chains = {each: chain_hashes(chain_root(each), prompt) for each in fingerprints}
        return Prefix(chains, await self._directory.matches(list(chains.values())))

    def book(self, demand: Demand, prefix: Prefix, history: History) -> Booking:
        refusals = Counter(
            name for route in history.refused_by for name in (route.worker, route.source)
        )

        def weigh(members: list[Member]) -> tuple[Route | None, dict[str, Candidate]]:
            candidates = {
                m.info.id: m.candidate(prefix.chain(m), prefix.match(m), refusals[m.info.id])
                for m in members
            }
            return self._policy.choose(demand, list(candidates.values())), candidates

        kinds = self._fleet.kinds
        if self._policy.uses_prefixes:
            kinds = [_shortlist(kind, prefix) for kind in kinds]
        # A worker that lost the job may be failing and still look alive, so it is the last resort.
        trusted = [
            m for kind in kinds for m in kind if m.alive and m.info.id not in history.lost_by
        ]
        route, candidates = weigh(trusted)
        if route is None:
            route, candidates = weigh(self._fleet.live())
        if route is None:
            length = demand.tokens + demand.new_tokens
            which = f" with a context of {length} tokens" if candidates else ""
            raise ServingError("unavailable", f"no worker{which} is available")
        if route in history.refused_by:
            raise ServingError("busy", "the workers' queues are full")

        self._policy.note(route)
        members = self._fleet.members
        held_tokens = demand.tokens - candidates[route.worker].on_device
        decode = Work(sequences=demand.choices, held_tokens=held_tokens)
        return Booking(route, members, prefix.chain(members[route.worker]), decode)


def _shortlist(kind: list[Member], prefix: Prefix) -> list[Member]:
    """Of many like workers: those with most of the prefix, and a few others for their load."""
    if len(kind) <= 3 * SHORTLIST:
        return kind
    holders = sorted(kind, key=prefix.match)[-SHORTLIST:]
    chain, least = prefix.chain(kind[0]), prefix.match(holders[0]).tokens // HASH_TOKENS
    if least < len(chain):
        digest = chain[least]
        holders += [m for m in kind if digest in m.coming or digest in m.fresh][:SHORTLIST]
    return holders + random.sample(kind, SHORTLIST)
