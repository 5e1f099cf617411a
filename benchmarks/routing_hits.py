"""Cache hits and balance of each routing, simulated: `python -m benchmarks.routing_hits TRACE`.

TRACE has the format of the traces that Moonshot AI and Tsinghua University publish with Mooncake
(https://github.com/kvcache-ai/Mooncake, Apache-2.0). The policy is the real one. The prefill
workers are models: each has an LRU cache of the trace's 512-token blocks, and serves its queue in
order at a fixed rate. A block that a worker fetches from another counts as a miss.
"""

import argparse
import statistics
from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import get_args

from baton.bench.files import TRACE_BLOCK_TOKENS, read_trace
from baton.services.common.settings import Routing
from baton.services.router.costs import Candidate, Demand
from baton.services.router.policy import Policy
from tests.services.router.support import worker_info

TRANSFER_SPEEDUP = 4


@dataclass
class Job:
    blocks: list[int]
    computed_tokens: int
    end: float


class Worker:
    def __init__(self, name, capacity, rate):
        self.info = worker_info(name, "prefill", max_model_len=2**30)
        self.capacity, self.rate = capacity, rate
        self.cache, self.queue = OrderedDict(), deque()
        self.requests = self.missed_tokens = 0
        # What the router can know: the cache as of the jobs that have ended, and the jobs sent.
        self.listed = OrderedDict()

    def candidate(self, request, now):
        while self.queue and self.queue[0].end <= now:
            self._store(self.listed, self.queue.popleft().blocks)
        listed = prefix_tokens(request, self.listed)
        return Candidate(
            info=self.info,
            on_device=listed,
            cached_tokens=listed,
            pending_tokens=prefix_tokens(request, {b for job in self.queue for b in job.blocks}),
            queued_tokens=sum(job.computed_tokens for job in self.queue),
            prefill_rate=self.rate,
            transfer_rate=TRANSFER_SPEEDUP * self.rate,
        )

    def serve(self, request, now, lender):
        """Returns the blocks that were cached here, and the time to the first token."""
        own = prefix_tokens(request, self.cache)
        fetched = max(prefix_tokens(request, lender.listed) - own, 0) if lender else 0
        computed = request.input_length - own - fetched
        start = max(now, self.queue[-1].end) if self.queue else now
        end = start + (computed + fetched / TRANSFER_SPEEDUP) / self.rate
        self.queue.append(Job(request.hash_ids, computed, end))
        self._store(self.cache, request.hash_ids)
        self.requests += 1
        self.missed_tokens += request.input_length - own
        return -(-own // TRACE_BLOCK_TOKENS), end - now

    def _store(self, cache, blocks):
        for block in reversed(blocks):  # so that tails are evicted first
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > self.capacity:
            cache.popitem(last=False)


def prefix_tokens(request, blocks):
    count = sum(1 for _ in takewhile(blocks.__contains__, request.hash_ids))
    return min(count * TRACE_BLOCK_TOKENS, request.input_length)


@dataclass
class Result:
    hit_rate: float  # of blocks
    most_requests: float  # of the busiest worker, over the mean
    most_tokens: float  # likewise, of the tokens that it computed or fetched
    ttft: list[float]


def simulate(trace, routing, count, capacity, rate, gateways=1):
    workers = {str(n): Worker(str(n), capacity, rate) for n in range(count)}
    policies, hits, ttft = [Policy(routing) for _ in range(gateways)], 0, []
    for number, request in enumerate(trace):
        policy, now = policies[number % gateways], request.timestamp / 1000
        candidates = [worker.candidate(request, now) for worker in workers.values()]
        route = policy.choose(Demand(tokens=request.input_length, new_tokens=1), candidates)
        policy.note(route)
        lender = workers.get(route.lender) if policy.uses_prefixes else None
        cached, seconds = workers[route.worker].serve(request, now, lender)
        hits += cached
        ttft.append(seconds)
    requests = [worker.requests for worker in workers.values()]
    tokens = [worker.missed_tokens for worker in workers.values()]
    return Result(
        hits / sum(len(request.hash_ids) for request in trace),
        max(requests) / statistics.mean(requests),
        max(tokens) / statistics.mean(tokens),
        ttft,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--gateways", type=int, default=1)
    parser.add_argument("--share", type=float, default=1 / 32, help="of all blocks, in one cache")
    parser.add_argument("--rate", type=float, default=40_000, help="a worker's tokens a second")
    args = parser.parse_args()

    trace = read_trace(args.trace)
    capacity = int(args.share * len({block for request in trace for block in request.hash_ids}))
    best = simulate(trace, "round-robin", 1, args.workers * capacity, float("inf")).hit_rate
    print(f"Simulated: {len(trace):,} requests, {args.workers} workers of {capacity:,} blocks")
    print(f"One cache of their combined size hits {best:.1%}")
    print("routing        hits  of that  most requests  most tokens  TTFT mean     p99")
    for routing in get_args(Routing):
        result = simulate(trace, routing, args.workers, capacity, args.rate, args.gateways)
        mean, p99 = statistics.mean(result.ttft), statistics.quantiles(result.ttft, n=100)[98]
        print(
            f"{routing:12} {result.hit_rate:6.1%} {result.hit_rate / best:8.1%}"
            f" {result.most_requests:13.2f}x {result.most_tokens:11.2f}x {mean:8.2f} s {p99:5.2f} s"
        )


if __name__ == "__main__":
    main()
