"""Chooses the workers for a job. It has no I/O and no clock, so a simulation can run it too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from baton.proto.directory import WorkerInfo
from baton.services.common.settings import Routing
from baton.services.router.costs import HAND_OVER_SECONDS, Candidate, Costs, Demand, Prefill
from baton.services.router.recent_use import RecentUse

LOCAL_MARGIN = 2.0  # how many times quicker a prefill on a decode worker must be to be chosen
LOCAL_MOST_TOKENS = 512
GROWTH_BLOCKS = 4  # the free blocks that a migrating sequence needs beyond its tokens

# Why a route was chosen. prefix: the computing worker has part of the prompt cached. fetch: it
# fetches a part from the lender. load: neither. local: a decode worker computes the prompt. drain:
# the job is migrating.
Reason = Literal["prefix", "fetch", "load", "local", "drain", "least-load", "round-robin"]


@dataclass(frozen=True, slots=True)
class Route:
    worker: str  # the id of the worker that gets the job and streams its tokens
    source: str | None = None  # the worker that computes the prompt, if that is another
    lender: str | None = field(default=None, compare=False)  # has a prefix worth fetching first
    reason: Reason = field(default="load", compare=False)
    # The prompt tokens that the computing worker lacks, and those of them that it cannot fetch.
    stored_tokens: int = field(default=0, compare=False)
    computed_tokens: int = field(default=0, compare=False)


class Policy:
    """Ranks routes by `routing`.

    A decode worker computes a prompt itself if it has fewer than `local_prefill_below` uncached
    tokens or, when that is None, if this is predicted to be quicker.
    """

    def __init__(self, routing: Routing = "ttft", local_prefill_below: int | None = None) -> None:
        self.uses_prefixes = routing == "ttft"
        self._routing = routing
        self._local_below = local_prefill_below if self.uses_prefixes else local_prefill_below or 0
        self._recent = RecentUse()

    def choose(self, demand: Demand, candidates: Sequence[Candidate]) -> Route | None:
        """The cheapest route, or None if no context is long enough."""
        # A source samples only one token, so only the streaming worker needs room for the output.
        able = [each for each in candidates if demand.tokens < each.info.max_model_len]
        if not any(_holds_all(each, demand) for each in able):
            return None
        # Ties go to the worker that has waited longest for a job.
        able.sort(key=lambda each: self._recent.last_used(each.info.id))
        costs = Costs(demand, candidates, self._recent)
        if demand.new_tokens == 1:
            prefillers = [each for each in able if each.info.role != "decode"] or able
            prefill = min(map(costs.prefill, prefillers), key=self._prefill_rank)
            worker = prefill.worker
        else:
            pairs = self._pairs(demand, able, costs)
            worker, prefill = min(pairs, key=lambda pair: self._pair_rank(demand, costs, *pair))
        return Route(
            worker.info.id,
            None if prefill.worker is worker else prefill.worker.info.id,
            prefill.lender.info.id if prefill.lender else None,
            self._reason(demand, prefill),
            prefill.stored,
            prefill.computed,
        )

    def note(self, route: Route) -> None:
        """Records that `route` has been taken."""
        self._recent.note(route.worker, route.source or route.worker, route.stored_tokens)

    def _pairs(
        self, demand: Demand, able: list[Candidate], costs: Costs
    ) -> Iterator[tuple[Candidate, Prefill]]:
        """The pairs of a decoding worker and a prefill that are worth comparing."""
        prefills = {c.info.id: costs.prefill(c) for c in able if c.info.role != "decode"}
        streamers = [each for each in able if _holds_all(each, demand)]
        decoders = [each for each in streamers if each.info.role == "decode"]
        sources: dict[str, Prefill] = {}  # the best for each fingerprint
        for each in sorted(prefills.values(), key=self._source_rank):
            sources.setdefault(each.worker.info.fingerprint, each)
        for fingerprint, source in sources.items():
            if peers := [each for each in decoders if each.info.fingerprint == fingerprint]:
                worker = min(peers, key=lambda each: self._pair_rank(demand, costs, each, source))
                local = costs.prefill(worker)
                quicker = self._local_below is None and _clearly_quicker(local, source)
                quicker &= not worker.info.drops_old_state or demand.tokens <= LOCAL_MOST_TOKENS
                has_media = demand.media_end and (
                    worker.info.drops_old_state or worker.cached_tokens < demand.media_end
                )
                stays = (quicker or self._is_short(demand, worker)) and not has_media
                yield worker, local if stays else source
        for worker in decoders:
            if worker.info.fingerprint not in sources:
                yield worker, costs.prefill(worker)

        for worker in [each for each in streamers if each.info.role == "both"]:
            yield worker, prefills[worker.info.id]
            source = sources[worker.info.fingerprint]
            helped = not decoders and source.worker.info.role == "prefill"
            if helped and not self._is_short(demand, worker):
                yield worker, source
        if all(each.info.role == "prefill" for each in streamers):
            yield from ((each, prefills[each.info.id]) for each in streamers)

    def _reason(self, demand: Demand, prefill: Prefill) -> Reason:
        if self._routing != "ttft":
            return self._routing
        if prefill.worker.info.role == "decode":
            return "local"
        if prefill.lender:
            return "fetch"
        return "prefix" if prefill.stored < demand.tokens else "load"

    def _is_short(self, demand: Demand, worker: Candidate) -> bool:
        """True if the worker lacks fewer of the prompt's tokens than `local_prefill_below`."""
        # A hand-over brings only the latest state, so a listed prefix may be of no use.
        cached = 0 if worker.info.drops_old_state else worker.cached_tokens
        return max(demand.tokens - cached, 1) < (self._local_below or 0)

    def _source_rank(self, prefill: Prefill) -> tuple[bool, tuple[int, float]]:
        return prefill.worker.info.role == "both", self._prefill_rank(prefill)

    def _prefill_rank(self, prefill: Prefill) -> tuple[int, float]:
        worker = prefill.worker
        if self._routing == "ttft":
            return worker.refusals, prefill.cost
        return worker.refusals, worker.queued_tokens if self._routing == "least-load" else 0

    def _pair_rank(
        self, demand: Demand, costs: Costs, worker: Candidate, prefill: Prefill
    ) -> tuple[float, ...]:
        """Fewest refusals first, then the least shortfall of KV room, then the lowest cost."""
        refusals, cost = self._prefill_rank(prefill)
        refusals += worker.refusals
        if self._routing != "ttft":
            sequences = worker.sequences if self._routing == "least-load" else 0
            # Ties between kinds of route go by turns too, or one kind would get every job.
            turns = (self._recent.last_used(each.info.id) for each in (worker, prefill.worker))
            return refusals, sequences, cost, *turns
        cost += costs.decode(worker)
        if prefill.worker is not worker:
            cost += costs.hand_over(prefill.worker, worker)
        needed = demand.tokens - worker.on_device + demand.choices * worker.info.block_size
        return refusals, max(needed - worker.free_tokens, 0), cost


def choose_migration_target(
    demand: Demand, old: WorkerInfo, candidates: Sequence[Candidate]
) -> Route | None:
    """The route to which a running sequence can move with its KV, or None if it fits nowhere."""
    fitting = [
        each
        for each in candidates
        if each.info.fingerprint == old.fingerprint
        and each.has_free_row
        and _holds_all(each, demand)
        and each.free_tokens >= demand.tokens + GROWTH_BLOCKS * each.info.block_size
    ]
    if not fitting:
        return None
    best = min(fitting, key=lambda c: (c.info.role == "prefill", c.lacks_adapter, c.sequences))
    return Route(best.info.id, None, old.id, "drain")


def _holds_all(worker: Candidate, demand: Demand) -> bool:
    return demand.tokens + demand.new_tokens <= worker.info.max_model_len


def _clearly_quicker(local: Prefill, remote: Prefill) -> bool:
    if local.computed > LOCAL_MOST_TOKENS:
        return False
    # Every sequence that decodes there waits for a local prefill too.
    delay = local.seconds * (1 + local.worker.sequences)
    return LOCAL_MARGIN * delay < remote.seconds + HAND_OVER_SECONDS
