"""What a job would cost on each worker, in seconds, from the rates that workers measure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from msgspec import Struct

from baton.engine.scheduling.step_meter import full_step_seconds
from baton.proto.control import Rates
from baton.proto.directory import WorkerInfo
from baton.proto.hashing import HASH_TOKENS
from baton.proto.sampling import Task
from baton.services.router.recent_use import RecentUse

# Tokens a second until some worker has measured them. Slow, so that a hand-over is the default.
ASSUMED_PREFILL_RATE = 1000.0
ASSUMED_TRANSFER_SPEEDUP = 4.0
ASSUMED_DISK_SPEEDUP = 2.0
HAND_OVER_SECONDS = 0.002  # the messages around a transfer
MIN_FETCH_TOKENS = 2 * HASH_TOKENS

# These costs are in tokens of prefill, so that they hold for any model and device.
HOST_COST = 0.15  # of bringing one token back from host memory
SEQUENCE_COST = 256.0  # of decoding beside one more sequence
ADAPTER_COST = 2048.0  # of loading an adapter, and so evicting another
STORE_COST = 8.0  # of storing one token, and so evicting one that a later job may want
HOT_STORE_COST = 0.5  # the same if a queued job shares the token, so that a copy will be used
RECENT_COST = 0.2  # of each token stored lately, or a shared prefix would fill one cache only


@dataclass(slots=True, kw_only=True)
class Demand:
    """What one job needs of a worker."""

    tokens: int  # the tokens that need KV: the prompt, and any output so far
    new_tokens: int  # the most that a choice may still add
    choices: int = 1
    priority: int = 0  # lower goes first
    adapter: str | None = None  # the digest of its LoRA adapter
    task: Task = "generate"
    # In an encoder's job, `tokens` and `new_tokens` add up to its longest input. This is the rest.
    packed_tokens: int = 0
    modalities: frozenset[str] = frozenset()  # of its media
    features: frozenset[str] = frozenset()  # see `SamplingParams.features`
    media_end: int = 0  # whoever lacks the KV of the tokens before this one needs a tower


class Candidate(Struct, kw_only=True):
    """A live worker's load, and how much of one job's prompt it has."""

    info: WorkerInfo
    # The lengths of four prefixes of the job's tokens.
    on_device: int = 0
    cached_tokens: int = 0  # on the device or in host memory
    on_disk: int = 0  # it can read these for a prompt that it computes, but does not lend them
    pending_tokens: int = 0  # to be computed here by jobs ahead of this one
    queued_tokens: int = 0
    sequences: int = 0
    free_tokens: int = 0  # room in the KV pool, counting blocks that are merely cached
    has_free_row: bool = True  # True if the batch has room and nothing is queued for it
    prefill_rate: float = 0  # tokens a second; 0 if not known
    full_rate: float = 0  # see `full_rate`
    transfer_rate: float = 0  # of the KV that it sends
    disk_rate: float = 0  # of reading from its disk tier
    refusals: int = 0  # how often a route through this worker has refused the job
    lacks_adapter: bool = False


class Prefill(Struct):
    """The predicted cost for one worker to compute a job's prompt."""

    worker: Candidate
    lender: Candidate | None  # the worker from which it first fetches a prefix
    stored: int  # tokens that it does not have in memory
    computed: int  # those of the stored tokens that it computes, and does not fetch or read
    seconds: float  # to the first token
    cost: float  # `seconds`, plus the cost to later jobs of what it evicts


class Costs:
    """Predicts the costs of one job on each candidate."""

    def __init__(self, demand: Demand, candidates: Sequence[Candidate], recent: RecentUse) -> None:
        self._tokens, self._recent = demand.tokens, recent
        self._prefill_rate = _mean([c.prefill_rate for c in candidates]) or ASSUMED_PREFILL_RATE
        self._transfer_rate = _mean([c.transfer_rate for c in candidates]) or (
            ASSUMED_TRANSFER_SPEEDUP * self._prefill_rate
        )
        # The role that computes prompts beside answers. Any does if no other is left.
        roles = {each.info.role for each in candidates}
        self._mixing = roles.pop() if len(roles) == 1 else "both"
        mixing = (c for c in candidates if c.full_rate and c.info.role == self._mixing)
        shares = [c.prefill_rate / c.full_rate for c in mixing if c.sequences and c.prefill_rate]
        self._share_beside_answers = median(shares) if shares else 1
        self._hot_tokens = max(each.pending_tokens for each in candidates)
        # The best lender for each KV fingerprint. A worker lends between two steps, so among equals
        # the least busy is best.
        holders = [each for each in candidates if each.cached_tokens >= MIN_FETCH_TOKENS]
        holders.sort(
            key=lambda each: (each.cached_tokens - _host_load_cost(each), -each.queued_tokens)
        )
        self._lenders = {each.info.fingerprint: each for each in holders}

    def prefill(self, worker: Candidate) -> Prefill:
        rate = self._rate(worker)
        own = max(worker.cached_tokens, worker.pending_tokens)
        stored = computed = max(self._tokens - own, 1)  # the last token is needed for its logits
        seconds = (worker.queued_tokens + _host_load_cost(worker)) / rate
        lender = self._lenders.get(worker.info.fingerprint)
        left, fetching = stored, math.inf
        if lender and lender.cached_tokens - own >= MIN_FETCH_TOKENS:
            left = max(self._tokens - lender.cached_tokens, 1)
            # Assume at least the mean, or a lender that was slow once would never be measured
            # again.
            transfer_rate = max(lender.transfer_rate, self._transfer_rate)
            fetching = (stored - left) / transfer_rate + _host_load_cost(lender) / rate
        reading = 0.0
        if worker.on_disk > own:
            disk_rate = worker.disk_rate or ASSUMED_DISK_SPEEDUP * rate
            if disk_rate > rate:
                computed = max(self._tokens - worker.on_disk, 1)
                reading = (stored - computed) / disk_rate
        if fetching + left / rate < reading + computed / rate:
            computed, seconds = left, seconds + fetching
        else:
            lender, seconds = None, seconds + reading
        seconds += computed / rate
        hot = max(self._hot_tokens - own, 0)
        cache_cost = HOT_STORE_COST * hot + STORE_COST * (stored - hot)
        cache_cost += RECENT_COST * self._recent.tokens(worker.info.id)
        cache_cost += ADAPTER_COST * worker.lacks_adapter
        cost = seconds + cache_cost / self._prefill_rate
        return Prefill(worker, lender, stored, computed, seconds, cost)

    def hand_over(self, source: Candidate, worker: Candidate) -> float:
        """Seconds to send `worker` the KV that it lacks from `source`."""
        missing = self._tokens - worker.cached_tokens
        loading = _host_load_cost(worker) + ADAPTER_COST * worker.lacks_adapter
        seconds = HAND_OVER_SECONDS + loading / self._prefill_rate
        return seconds + missing / (source.transfer_rate or self._transfer_rate)

    def decode(self, worker: Candidate) -> float:
        """The cost, in seconds, of sharing decode steps with the sequences already on `worker`."""
        return SEQUENCE_COST * worker.sequences / self._prefill_rate

    def _rate(self, worker: Candidate) -> float:
        """The tokens a second at which a worker would compute the prompt.

        What a `both` worker last measured mostly shows whether it then had answers, which keep its
        steps short. So its speed is taken from its step times, and what answers cost from all.
        """
        if worker.full_rate and worker.info.role == self._mixing:
            return worker.full_rate * (self._share_beside_answers if worker.sequences else 1)
        return worker.prefill_rate or self._prefill_rate


def full_rate(rates: Rates | None) -> float:
    """The prompt tokens a second in full steps. 0 without trials, as the fit may then be wild."""
    if not (rates and rates.least_prompt_step and rates.prompt_token):
        return 0
    return rates.step_tokens / full_step_seconds(rates)


def _host_load_cost(worker: Candidate) -> float:
    """The cost, in tokens of prefill, of loading a worker's prefix from host memory."""
    return HOST_COST * max(worker.cached_tokens - max(worker.on_device, worker.pending_tokens), 0)


def _mean(rates: list[float]) -> float:
    known = [rate for rate in rates if rate > 0]
    return sum(known) / len(known) if known else 0
