"""Which workers get a job. Pure functions, so that a simulation can run them too.

Costs are in tokens of prefill: what a worker would compute in the time that something takes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.proto.directory import WorkerInfo

# A queued token delays this job. A computed one also delays the jobs behind it and takes cache.
COMPUTE_COST = 2.0
TRANSFER_COST = 0.25  # of moving one token's KV
SEQUENCE_COST = 256.0  # of decoding beside one more sequence


@dataclass(slots=True, kw_only=True)
class Demand:
    tokens: int  # those that need KV: the prompt, and any output so far
    new_tokens: int  # the most that a choice may still add
    choices: int = 1


@dataclass(slots=True, kw_only=True)
class Candidate:
    """A live worker, as it looks to one job."""

    info: WorkerInfo
    cached_tokens: int = 0  # of this job's tokens
    queued_tokens: int = 0
    sequences: int = 0
    free_tokens: int = 0  # room in the KV pool, counting blocks that are merely cached
    refusals: int = 0  # of this job, by routes that this worker was part of


@dataclass(frozen=True, slots=True)
class Route:
    worker: str  # gets the job and streams its tokens
    source: str | None = None  # computes the prompt for it


def choose_route(
    demand: Demand, candidates: Sequence[Candidate], local_prefill_below: int = 0
) -> Route | None:
    """The cheapest route, or None if no context is long enough. Ties go to earlier candidates."""
    length = demand.tokens + demand.new_tokens
    able = [each for each in candidates if length <= each.info.max_model_len]
    if not able:
        return None
    if demand.new_tokens == 1:
        prefillers = [each for each in able if each.info.role != "decode"] or able
        return Route(min(prefillers, key=lambda each: _prefill_rank(demand, each)).info.id)
    pairs = _pairs(demand, able, local_prefill_below)
    worker, source = min(pairs, key=lambda pair: _pair_rank(demand, *pair))
    return Route(worker.info.id, None if source is worker else source.info.id)


def prefix_matters(workers: Sequence[WorkerInfo], local_prefill_below: int) -> bool:
    """Whether what is cached could change a route. If not, a lookup would only add latency."""
    if len(workers) == 2 and {info.role for info in workers} == {"prefill", "decode"}:
        return local_prefill_below > 0
    return len(workers) > 1


def uncached_tokens(demand: Demand, candidate: Candidate) -> int:
    # The last token is always computed, for its logits.
    return max(demand.tokens - candidate.cached_tokens, 1)


def _pairs(
    demand: Demand, able: list[Candidate], local_prefill_below: int
) -> Iterator[tuple[Candidate, Candidate]]:
    """The (decoding, prefilling) pairs worth comparing. A worker may be paired with itself."""
    sources: dict[str, Candidate] = {}  # the best for each fingerprint
    prefillers = [each for each in able if each.info.role != "decode"]
    prefillers.sort(key=lambda each: (each.info.role == "both", _prefill_rank(demand, each)))
    for each in prefillers:
        sources.setdefault(each.info.fingerprint, each)

    has_decode = any(each.info.role == "decode" for each in able)
    for worker in [each for each in able if each.info.role != "prefill"] or able:
        source = sources.get(worker.info.fingerprint)
        short = uncached_tokens(demand, worker) < local_prefill_below
        if source is None or short or worker.info.role == "prefill":
            yield worker, worker
        elif worker.info.role == "decode":
            yield worker, source
        else:
            yield worker, worker
            if not has_decode and source.info.role == "prefill":
                yield worker, source


def _prefill_rank(demand: Demand, candidate: Candidate) -> tuple[int, float]:
    cost = candidate.queued_tokens + COMPUTE_COST * uncached_tokens(demand, candidate)
    return candidate.refusals, cost


def _pair_rank(demand: Demand, worker: Candidate, source: Candidate) -> tuple[int, int, float]:
    """Fewest refusals first, then the least shortfall of KV room, then the lowest cost."""
    refusals, cost = _prefill_rank(demand, source)
    missing = uncached_tokens(demand, worker)
    cost += SEQUENCE_COST * worker.sequences
    if source is not worker:
        cost += TRANSFER_COST * missing
    needed = missing + demand.choices * worker.info.block_size
    return refusals + worker.refusals, max(needed - worker.free_tokens, 0), cost
