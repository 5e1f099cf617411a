"""Gathers the candidates for a job, asks the policy, and assigns the job to its choice."""

import random
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from baton.proto.media import MediaItem
from baton.proto.sampling import missing_feature
from baton.proto.weights import Phase
from baton.services.directory import Directory
from baton.services.router.assignment import Assignment
from baton.services.router.balance.traffic import Traffic
from baton.services.router.costs import Candidate, Demand
from baton.services.router.errors import NO_ADAPTERS, ServingError, ServingErrorKind
from baton.services.router.fleet import SHORTLIST, Fleet, WorkerGroup
from baton.services.router.history import MAX_WORKERS_AT_RISK, Admission, Attempts, History
from baton.services.router.media import MediaSupplier
from baton.services.router.policy import Policy, Route, choose_migration_target
from baton.services.router.prefix_lookup import NO_MATCH, PrefixFinder, PrefixLookup
from baton.services.router.unindexed import UnindexedHolders
from baton.services.router.weights.parking import Parking
from baton.services.router.worker_view import WorkerView


class Dispatcher:
    def __init__(
        self,
        fleet: Fleet,
        directory: Directory,
        policy: Policy,
        max_queue_seconds: float,
        max_gap_seconds: float | None,
    ) -> None:
        self._fleet, self._policy, self._finder = fleet, policy, PrefixFinder(fleet, directory)
        self.max_gap_seconds = max_gap_seconds
        self.max_queue_seconds, self.media = max_queue_seconds, MediaSupplier(fleet)
        self.traffic: Traffic | None = None  # where generations count themselves, if anywhere
        self.parking = Parking()

    @property
    def has_closed_workers(self) -> bool:
        """True if a job that has no route now may get one after a pause, a sleep or an update."""
        return any(worker.phase != "serving" for worker in self._fleet.live())

    async def look_up(
        self, prompt: list[int], scope: str, media: Sequence[MediaItem] = ()
    ) -> PrefixLookup:
        if len(self._fleet.workers) < 2 or not self._policy.uses_prefixes:
            return PrefixLookup()
        return await self._finder.look_up(prompt, scope, media)

    def note_answer(self, assignment: Assignment, output: Sequence[int]) -> None:
        self._finder.note(assignment.answered(output))

    def contexts(self, demand: Demand) -> list[int]:
        """The context lengths of the live workers that could serve `demand`, shortest first."""
        return sorted({worker.info.max_model_len for worker in self._able(demand)})

    def assign(
        self, demand: Demand, prefix: PrefixLookup, history: History, attempts: Attempts
    ) -> Assignment:
        """Routes a job, or raises ServingError.

        It keeps the request within `MAX_WORKERS_AT_RISK`.
        """
        refused_by = attempts.refused_by
        weights = "" if attempts.is_kept else history.request.bound_weights
        # A worker that is about to close gets only jobs that no other can take, or it never would.
        is_open = not weights or any(
            w.alive and w.takes(weights) and w.serves(demand) for w in self._fleet.workers.values()
        )
        phase: Phase = "serving" if is_open else "finishing"
        refusals = [name for route in refused_by for name in (route.worker, route.source)]
        limit, now = 0 if history.admitted else self.max_queue_seconds, time.monotonic()
        request, at_risk = history.request, history.request.at_risk

        def is_full(worker: WorkerView) -> bool:
            return limit > 0 and worker.queue_delay.exceeds(limit, demand.priority, now)

        def describe(worker: WorkerView) -> Candidate:
            refused = refusals.count(worker.id) + is_full(worker)
            return worker.candidate(prefix.chain(worker), prefix.match(worker), refused, demand)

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
            for workers in self._pools(demand, prefix, history, at_risk):
                candidates = [describe(each) for each in workers if each.takes(weights, phase)]
                if (route := choose(wanted, candidates)) is None:
                    continue
                if route in refused_by or is_full(self._fleet.workers[route.worker]):
                    raise ServingError("busy", "the workers' queues are full")
                request.weights = weights or self._fleet.workers[route.worker].info.weights
                self._policy.note(route)
                return Assignment(route, self._fleet.workers, wanted, prefix, request)
        if (
            weights
            and (live := self._fleet.live())
            and not any(w.takes(weights, phase) for w in live)
        ):
            raise ServingError("unavailable", "the weights that began this answer are gone")
        raise self._why_not(demand, request)

    def assign_migration(
        self, demand: Demand, prefix: PrefixLookup, request: Admission, old: WorkerView
    ) -> Assignment | None:
        """Routes a running choice away from the draining worker `old`. None if it fits nowhere."""
        # The worker is draining, and the request has not crashed it.
        if old.id not in request.lost_by:
            request.suspects.discard(old.id)
        at_risk = request.at_risk
        candidates = [
            worker.candidate([], NO_MATCH, 0, demand)
            for worker in self._able(demand)
            if len(at_risk | {worker.id}) <= MAX_WORKERS_AT_RISK and worker.takes(request.weights)
        ]
        route = choose_migration_target(demand, old.info, candidates)
        return Assignment(route, self._fleet.workers, demand, prefix, request) if route else None

    def _able(self, demand: Demand) -> list[WorkerView]:
        return [worker for worker in self._fleet.live() if worker.serves(demand)]

    def _why_not(self, demand: Demand, request: Admission) -> ServingError:
        """The error for a job that has no route."""
        if not (live := self._fleet.live()):
            return ServingError("unavailable", "no worker is available")
        if not any(worker.phase == "serving" for worker in live):
            return ServingError("unavailable", "the workers are paused")
        if not any(demand.task in worker.info.tasks for worker in live):
            message = f"no available worker can {demand.task}"
            # A worker that can may be back soon, so the client should try again.
            workers = self._fleet.workers.values()
            if request.granted or any(demand.task in worker.info.tasks for worker in workers):
                return ServingError("unavailable", message)
            why = live[0].info.task_refusals.get(demand.task)
            return ServingError("invalid", f"{message}: {why}" if why else message)
        for modality in demand.modalities.difference(*(each.info.modalities for each in live)):
            listed = any(
                modality in each.info.modalities for g in self._fleet.groups for each in g.workers
            )
            kind: ServingErrorKind = "unavailable" if request.granted or listed else "invalid"
            return ServingError(kind, f"no available worker takes {modality} input")
        for feature in demand.features.difference(*(each.info.features for each in live)):
            kind = "unavailable" if request.granted else "invalid"
            return ServingError(kind, missing_feature(feature))
        if not self._able(demand):
            return ServingError("unavailable" if request.granted else "invalid", NO_ADAPTERS)
        if request.suspects and (count := len(request.at_risk)) >= MAX_WORKERS_AT_RISK:
            return ServingError("unavailable", f"{count} workers failed on this request")
        length = demand.tokens + demand.new_tokens
        return ServingError(
            "unavailable", f"no worker with a context of {length} tokens is available"
        )

    def _demands(self, demand: Demand, request: Admission) -> Iterator[Demand]:
        """Yields `demand`, then after a failure shorter versions of it: those beat an error."""
        yield demand
        for context in reversed(self.contexts(demand)) if request.suspects else ():
            if 0 < context - demand.tokens < demand.new_tokens:
                yield replace(demand, new_tokens=context - demand.tokens)

    def _pools(
        self, demand: Demand, prefix: PrefixLookup, history: History, at_risk: set[str]
    ) -> Iterator[list[WorkerView]]:
        """Yields sets of workers to choose among, the preferred set first."""
        request, trusted = history.request, []
        for group in self._fleet.groups:
            if demand.task not in group.workers[0].info.tasks:
                continue
            if demand.adapter or demand.modalities or demand.features:
                group = WorkerGroup(worker for worker in group.workers if worker.serves(demand))
            workers: Iterable[WorkerView] = group.values()
            if self._policy.uses_prefixes and group.is_large:
                workers = _shortlist(group, demand, prefix, at_risk, self._fleet.unindexed)
            trusted += [m for m in workers if m.alive and m.id not in request.lost_by]
        replacement = self._fleet.workers.get(request.replacement or "")
        if (
            replacement
            and replacement.alive
            and replacement.serves(demand)
            and replacement.id not in request.lost_by
        ):
            wanted = (
                None
                if replacement.info.role == "prefill"
                else ("prefill", replacement.info.fingerprint)
            )
            yield [
                replacement,
                *(m for m in trusted if (m.info.role, m.info.fingerprint) == wanted),
            ]
        if history.fingerprint:
            yield [m for m in trusted if m.info.fingerprint == history.fingerprint]
        yield trusted
        # A worker that lost the job may be failing and still look alive, so it is the last resort.
        yield self._able(demand)


def _shortlist(
    group: WorkerGroup,
    demand: Demand,
    prefix: PrefixLookup,
    at_risk: set[str],
    unindexed: UnindexedHolders,
) -> Iterable[WorkerView]:
    """Picks from a large group the workers with most of the prefix, and a few at random."""
    best = [group[name] for name in islice(filter(group.__contains__, prefix.matches), SHORTLIST)]
    least = prefix.match(best[-1]).tokens if len(best) == SHORTLIST else 0
    holders = filter(group.__contains__, unindexed.holders(prefix.chain(group.workers[0]), least))
    best += [group[name] for name in islice(holders, SHORTLIST)]
    if demand.adapter:
        loaded = [worker for worker in group.workers if demand.adapter in (worker.adapters or ())]
        best += random.sample(loaded, min(len(loaded), SHORTLIST))
    best += [group[name] for name in at_risk if name in group]
    # The lookup named these, so their matches are known. A second attempt samples others.
    others = [group[name] for name in prefix.sampled if name in group]
    prefix.sampled.difference_update(worker.id for worker in others)
    return dict.fromkeys(best + (others or group.sample()))
