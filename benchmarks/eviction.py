"""Prefix hits with and without marks, on a trace: `python -m benchmarks.eviction TRACE`.

TRACE has Mooncake's format (see `routing_hits.py`). Its requests go one after another through the
real cache manager, on the trace's clock. No model runs. The trace names no tool calls or cache
keys, so the only marks are those of conversations that return. It cannot tell whether a prompt's
last, partial block or a reply is repeated later, so those are left out, and count as misses.

Each part of the trace starts with an empty cache, which holds a share of that part's blocks.
"""

import argparse
from pathlib import Path

from baton.bench.files import TRACE_BLOCK_TOKENS, read_trace
from baton.engine.cache.block_table import BlockTable
from baton.engine.cache.conversations import Conversations, Turn
from baton.engine.cache.layout import CacheLayout
from baton.engine.cache.manager import CacheManager
from baton.engine.cache.recurrent import GENERATION_PROMPT_TOKENS
from baton.proto.hashing import HASH_TOKENS

BLOCK_SIZE = 256
_HASHES = TRACE_BLOCK_TOKENS // HASH_TOKENS


def whole_blocks(request):
    return request.hash_ids[: request.input_length // TRACE_BLOCK_TOKENS]


def hit_rate(trace, tokens, marks):
    """The share of the prompts' tokens that a cache of `tokens` has. Without `marks` it is LRU."""
    cache, hits = CacheManager(CacheLayout(BLOCK_SIZE), tokens // BLOCK_SIZE), 0
    conversations = Conversations(cache)
    for job, request in enumerate(trace):
        cache.marks.clock = lambda now=request.timestamp / 1000: now
        ids = whole_blocks(request)
        hashes = [run for each in ids for run in range(each * _HASHES, (each + 1) * _HASHES)]
        length, table = len(ids) * TRACE_BLOCK_TOKENS, BlockTable()
        prefix = cache.find_prefix(hashes, length // BLOCK_SIZE)
        if not ids or cache.allocate(table, prefix, 0, length, "compute") is None:
            continue
        hits += (cached := prefix.length * BLOCK_SIZE)
        cache.publish(table, hashes, table.length)
        cache.truncate(table, 0)
        cache.take_changes()
        if marks:
            conversations.note(Turn(hashes, length + GENERATION_PROMPT_TOKENS, cached), "", job)
    return hits / sum(request.input_length for request in trace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--part", choices=["first", "second", "whole"], default="second")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.025, 0.05, 0.1, 0.2, 0.5])
    args = parser.parse_args()

    trace = read_trace(args.trace)
    middle = len(trace) // 2
    trace = {"first": trace[:middle], "second": trace[middle:], "whole": trace}[args.part]
    tokens = TRACE_BLOCK_TOKENS * len({each for request in trace for each in whole_blocks(request)})
    print(f"{len(trace):,} requests, with a working set of {tokens:,} tokens")
    print(f"A cache of all of it hits {hit_rate(trace, tokens, False):.2%}")
    print("cache     LRU   marks    gain")
    for share in args.shares:
        plain, marked = (hit_rate(trace, int(share * tokens), marks) for marks in (False, True))
        print(f"{share:5.1%} {plain:7.2%} {marked:7.2%} {marked / plain - 1:+7.1%}")


if __name__ == "__main__":
    main()
