"""Gives the policy what it needs to know, and books the work that it assigns."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from baton.services.directory import Directory
from baton.services.router.booking import Booking
from baton.services.router.costs import Candidate, Demand
from baton.services.router.errors import NO_ADAPTERS, ServingError
from baton.services.router.fleet import SHORTLIST, Fleet, Kind
from baton.services.router.history import MAX_WORKERS_AT_RISK, Admission, History
from baton.services.router.member import Member
from baton.services.router.policy import Policy, Route, choose_refuge
from baton.services.router.prefixes import NO_MATCH, Finder, Prefix
from baton.services.router.unlisted import Openings


class Dispatcher:
    def __init__(
        self, fleet: Fleet, directory: Directory, policy: Policy, max_queue_seconds: float
    ) -> None:
        self._fleet, self._policy, self._finder = fleet, policy, Finder(fleet, directory)
        self.max_queue_seconds = max_queue_seconds

    async def look_up(self, prompt: list[int], scope: str) -> Prefix:
        if len(self._fleet.members) < 2 or not self._policy.uses_prefixes:
            return Prefix()
        return await self._finder.look_up(prompt, scope)

    def note_answer(self, booking: Booking, output: Sequence[int]) -> None:
        self._finder.note(booking.answered(output))

    def contexts(self, demand: Demand) -> list[int]:
        """Those of the live workers that could serve it, shortest first."""
        return sorted({member.info.max_model_len for member in self._able(demand)})

    def book(
        self, demand: Demand, prefix: Prefix, history: History, refused_by: tuple[Route, ...]
    ) -> Booking:
        """The route adds to the request's workers at risk only as far as the bound allows."""
        refusals = [name for route in refused_by for name in (route.worker, route.source)]
        limit, now = 0 if history.admitted else self.max_queue_seconds, time.monotonic()
        request, at_risk = history.request, history.request.at_risk

        def is_full(member: Member) -> bool:
            return limit > 0 and member.backlog.exceeds(limit, demand.priority, now)

        def describe(member: Member) -> Candidate:
            refused = refusals.count(member.id) + is_full(member)
            return member.candidate(prefix.chain(member), prefix.match(member), refused, demand)

        def choose(wanted: Demand, candidates: list[Candidate]) -> Route | None:
            if (route := self._policy.choose(wanted, candidates)) is None:
                return None
            if len(at_risk | {route.worker, route.source or route.worker}) <= MAX_WORKERS_AT_RISK:
                return route
            allowed = at_risk | {route.worker} if len(at_risk) < MAX_WORKERS_AT_RISK else at_risk
            within = self._policy.choose(wanted, [c for c in candidates if c.info.id in allowed])
            # One prompt of a batch may need a longer context than the others' workers have.
            return within if request.suspects else within or route

        for wanted in self._demands(demand, request):
            for members in self._pools(demand, prefix, history, at_risk):
                if (route := choose(wanted, list(map(describe, members)))) is None:
                    continue
                if route in refused_by or is_full(self._fleet.members[route.worker]):
                    raise ServingError("busy", "the workers' queues are full")
                if not request.claim_weights(self._fleet.members[route.worker].info.weights):
                    raise ServingError("unavailable", "the weights that began this answer are gone")
                self._policy.note(route)
                return Booking(route, self._fleet.members, wanted, prefix, request)
        raise self._why_not(demand, request)

    def book_move(
        self, demand: Demand, prefix: Prefix, request: Admission, old: Member
    ) -> Booking | None:
        if old.id not in request.lost_by:  # it is leaving, and the request has not crashed it
            request.suspects.discard(old.id)
        at_risk = request.at_risk
        candidates = [
            member.candidate([], NO_MATCH, 0, demand)
            for member in self._able(demand)
            if len(at_risk | {member.id}) <= MAX_WORKERS_AT_RISK
        ]
        route = choose_refuge(demand, old.info, candidates)
        return Booking(route, self._fleet.members, demand, prefix, request) if route else None

    def _able(self, demand: Demand) -> list[Member]:
        return [member for member in self._fleet.live() if member.serves(demand)]

    def _why_not(self, demand: Demand, request: Admission) -> ServingError:
        if not (live := self._fleet.live()):
            return ServingError("unavailable", "no worker is available")
        if not any(demand.task in member.info.tasks for member in live):
            message = f"no available worker can {demand.task}"
            # A worker that can may be back soon, so the client should try again.
            members = self._fleet.members.values()
            if request.granted or any(demand.task in member.info.tasks for member in members):
                return ServingError("unavailable", message)
            why = live[0].info.task_refusals.get(demand.task)
            return ServingError("invalid", f"{message}: {why}" if why else message)
        if not self._able(demand):
            return ServingError("unavailable" if request.granted else "invalid", NO_ADAPTERS)
        if request.suspects and (count := len(request.at_risk)) >= MAX_WORKERS_AT_RISK:
            return ServingError("unavailable", f"{count} workers failed on this request")
        length = demand.tokens + demand.new_tokens
        return ServingError(
            "unavailable", f"no worker with a context of {length} tokens is available"
        )

    def _demands(self, demand: Demand, request: Admission) -> Iterator[Demand]:
        """After a failure, a shorter answer is better than an error."""
        yield demand
        for context in reversed(self.contexts(demand)) if request.suspects else ():
            if 0 < context - demand.tokens < demand.new_tokens:
                yield replace(demand, new_tokens=context - demand.tokens)

    def _pools(
        self, demand: Demand, prefix: Prefix, history: History, at_risk: set[str]
    ) -> Iterator[list[Member]]:
        """The workers to choose among, the preferred ones first."""
        request, trusted = history.request, []
        for kind in self._fleet.kinds:
            if demand.task not in kind.members[0].info.tasks:
                continue
            if demand.adapter:
                kind = Kind(member for member in kind.members if member.serves(demand))
            members: Iterable[Member] = kind.values()
            if self._policy.uses_prefixes and kind.is_large:
                members = _shortlist(kind, demand, prefix, at_risk, self._fleet.unlisted)
            trusted += [m for m in members if m.alive and m.id not in request.lost_by]
        heir = self._fleet.members.get(request.replacement or "")
        if heir and heir.alive and heir.serves(demand) and heir.id not in request.lost_by:
            wanted = None if heir.info.role == "prefill" else ("prefill", heir.info.fingerprint)
            yield [heir, *(m for m in trusted if (m.info.role, m.info.fingerprint) == wanted)]
        if history.fingerprint:
            yield [m for m in trusted if m.info.fingerprint == history.fingerprint]
        yield trusted
        # A worker that lost the job may be failing and still look alive, so it is the last resort.
        yield self._able(demand)


def _shortlist(
    kind: Kind, demand: Demand, prefix: Prefix, at_risk: set[str], unlisted: Openings
) -> Iterable[Member]:
    """Of many like workers: those with most of the prefix, and a few others for their load."""
    best = [kind[name] for name in islice(filter(kind.__contains__, prefix.matches), SHORTLIST)]
    least = prefix.match(best[-1]).tokens if len(best) == SHORTLIST else 0
    holders = filter(kind.__contains__, unlisted.holders(prefix.chain(kind.members[0]), least))
    best += [kind[name] for name in islice(holders, SHORTLIST)]
    if demand.adapter:
        loaded = [member for member in kind.members if demand.adapter in (member.adapters or ())]
        best += random.sample(loaded, min(len(loaded), SHORTLIST))
    best += [kind[name] for name in at_risk if name in kind]
    # The index was asked about these. A second attempt draws others.
    others = [kind[name] for name in prefix.sampled if name in kind]
    prefix.sampled.difference_update(member.id for member in others)
    return dict.fromkeys(best + (others or kind.sample()))
