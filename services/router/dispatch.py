"""Gives the policy what it needs to know, and books the work that it assigns."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from baton.proto.hashing import HASH_TOKENS, chain_hashes, chain_root
from baton.services.directory import Directory, Match
from baton.services.router.costs import Demand
from baton.services.router.errors import ServingError
from baton.services.router.fleet import Fleet
from baton.services.router.history import MAX_WORKERS_AT_RISK, History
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


class Booking:
    """One job's share of its workers' load, from routing until `release`."""

    def __init__(
        self, route: Route, members: dict[str, Member], demand: Demand, prefix: Prefix
    ) -> None:
        self.route, self.worker = route, members[route.worker]
        self.source = members[route.source or route.worker]  # it computes the prompt
        self.lender = members[route.lender] if route.lender else None
        self.prefilling, self.new_tokens = True, demand.new_tokens
        self._chain = prefix.chain(self.worker)
        new_tokens = demand.tokens - self.worker.on_device(self._chain, prefix.match(self.worker))
        self._decode = Work(sequences=demand.choices, held_tokens=new_tokens)
        self._prefill = Work(queued_tokens=route.computed_tokens)
        self.source.add_work(self._prefill)
        self.worker.add_work(self._decode)
        self.worker.backlog.add(self, demand.priority, time.monotonic())

    @property
    def at_risk(self) -> set[str]:
        """The workers that the job could crash."""
        return {self.worker.id, self.source.id} if self.prefilling else {self.worker.id}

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

    async def look_up(self, prompt: list[int], scope: str) -> Prefix:
        if len(self._fleet.members) < 2 or not self._policy.uses_prefixes:
            return Prefix()
        fingerprints = {next(iter(kind.values())).info.fingerprint for kind in self._fleet.kinds}
        chains = {each: chain_hashes(chain_root(each, scope), prompt) for each in fingerprints}
        return Prefix(chains, await self._directory.matches(list(chains.values())))

    def contexts(self) -> list[int]:
        """Those of the live workers, shortest first."""
        return sorted({member.info.max_model_len for member in self._fleet.live()})

    def book(
        self,
        demand: Demand,
        prefix: Prefix,
        history: History,
        refused_by: tuple[Route, ...],
        at_risk: set[str],
    ) -> Booking:
        """After a failure, the route adds to `at_risk` only as far as the bound allows."""
        refusals = Counter(name for route in refused_by for name in (route.worker, route.source))
        limit, now = 0 if history.admitted else self._max_queue_seconds, time.monotonic()

        def is_full(member: Member) -> bool:
            return limit > 0 and member.backlog.exceeds(limit, demand.priority, now)

        def choose(wanted: Demand, members: list[Member]) -> Route | None:
            candidates = [
                m.candidate(prefix.chain(m), prefix.match(m), refusals[m.id] + is_full(m))
                for m in members
            ]
            route = self._policy.choose(wanted, candidates)
            if route is None or not history.suspects:
                return route
            if len(at_risk | {route.worker, route.source or route.worker}) <= MAX_WORKERS_AT_RISK:
                return route
            allowed = at_risk | {route.worker} if len(at_risk) < MAX_WORKERS_AT_RISK else at_risk
            return self._policy.choose(wanted, [c for c in candidates if c.info.id in allowed])

        for wanted in self._demands(demand, history):
            for members in self._pools(prefix, history):
                if (route := choose(wanted, members)) is None:
                    continue
                if route in refused_by or is_full(self._fleet.members[route.worker]):
                    raise ServingError("busy", "the workers' queues are full")
                self._policy.note(route)
                return Booking(route, self._fleet.members, wanted, prefix)
        if len(at_risk) >= MAX_WORKERS_AT_RISK and self._fleet.live():
            raise ServingError("unavailable", f"{len(at_risk)} workers failed on this request")
        length = demand.tokens + demand.new_tokens
        which = f" with a context of {length} tokens" if self._fleet.live() else ""
        raise ServingError("unavailable", f"no worker{which} is available")

    def book_move(self, demand: Demand, prefix: Prefix, old: Member) -> Booking | None:
        candidates = [member.candidate([], _NO_MATCH, 0) for member in self._fleet.live()]
        route = choose_refuge(demand, old.info, candidates)
        return Booking(route, self._fleet.members, demand, prefix) if route else None

    def _demands(self, demand: Demand, history: History) -> Iterator[Demand]:
        """After a failure, a shorter answer is better than an error."""
        yield demand
        for context in reversed(self.contexts()) if history.suspects else ():
            if 0 < context - demand.tokens < demand.new_tokens:
                yield replace(demand, new_tokens=context - demand.tokens)

    def _pools(self, prefix: Prefix, history: History) -> Iterator[list[Member]]:
        """The workers to choose among, the preferred ones first."""
        kinds = [
            _shortlist(kind, prefix) if self._policy.uses_prefixes else kind.values()
            for kind in self._fleet.kinds
        ]
        trusted = [m for kind in kinds for m in kind if m.alive and m.id not in history.lost_by]
        heir = self._fleet.members.get(history.replacement or "")
        if heir and heir.alive and heir.id not in history.lost_by:
            wanted = None if heir.info.role == "prefill" else ("prefill", heir.info.fingerprint)
            yield [heir, *(m for m in trusted if (m.info.role, m.info.fingerprint) == wanted)]
        if history.fingerprint:
            yield [m for m in trusted if m.info.fingerprint == history.fingerprint]
        yield trusted
        # A worker that lost the job may be failing and still look alive, so it is the last resort.
        yield self._fleet.live()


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
