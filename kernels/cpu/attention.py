"""Paged attention that reads the cache where it lies.

An item is some queries that share a KV head, one in each lane: a token's heads, then the next
token's. It goes through their keys eight at a time, with a running softmax. So one kernel serves
prompts and decoding, and no sum runs across lanes.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from baton.kernels.attention.plan import (
    MERGE_WIDTH,
    WORK_WIDTH,
    AttentionBatch,
    Scoring,
    Spans,
    Tiling,
    Work,
    expand,
)
from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.language import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    exp,
    fma,
    full,
    loop,
    maximum,
    minimum,
    scratch,
    where,
)
from baton.kernels.cpu.threads import address, kernel

_KEYS = 8
_NO_SCORE = -1e30  # the greatest score before any is seen. Infinities would subtract to NaN.


def no_tiles(spans: Spans, tiling: Tiling) -> Work:
    """Only a GPU's kernels read tiles, and planning them takes a CPU as long as a layer."""
    return Work(
        *(np.empty((0, width), np.int32) for width in (WORK_WIDTH, WORK_WIDTH, MERGE_WIDTH))
    )


def paged_attention(
    queries: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring
) -> Tensor:
    (tokens, heads, dim), (_, _, kv_heads, block_size, _) = queries.shape, cache.shape
    if (planned := batch.derived.get("cpu")) is None:
        planned = batch.derived["cpu"] = _plan(batch, heads // kv_heads, _lanes())
    work, positions, covered = planned
    if queries.stride()[1:] != (dim, 1):
        queries = queries.contiguous()
    make = torch.empty if covered == tokens else torch.zeros
    out, sinks, slopes = (
        make(tokens, heads * dim, dtype=queries.dtype),
        scoring.sinks,
        scoring.slopes,
    )
    _attend(
        types=(queries.dtype, cache.dtype),
        shape=(heads, kv_heads, block_size, dim),
        scale=scoring.scale or dim**-0.5,
        cap=scoring.cap,
        chunked=scoring.chunked,
        has_sinks=sinks is not None,
        has_slopes=slopes is not None,
        lanes=_lanes(),
    )(
        work.shape[0] * kv_heads,
        work.data_ptr(),
        queries.data_ptr(),
        positions.data_ptr(),
        batch.block_table.data_ptr(),
        cache.data_ptr(),
        address(sinks),
        address(slopes),
        out.data_ptr(),
        queries.stride(0),
        batch.block_table.stride(0),
        *cache.stride()[:2],
        scoring.window or 2**30,
        scoring.first_key,
    )
    return out


@functools.cache
def _lanes() -> int:
    """Few enough for the scores of `_KEYS` to stay in registers."""
    return 16 if host().has("avx512f") else 8


def _plan(batch: AttentionBatch, group: int, lanes: int) -> tuple[Tensor, Tensor, int]:
    """Each item's row, first query and count; the positions; and how many tokens the spans have.

    Query `n` of a KV head is that head's `n % group`th of token `n // group`.
    """
    assert batch.block_table.dtype == torch.int32
    spans = batch.spans
    span, index = expand(-(-spans.counts * group // lanes))
    first, left = (
        spans.starts[span] * group + index * lanes,
        spans.counts[span] * group - index * lanes,
    )
    work = np.stack((spans.rows[span], first, np.minimum(left, lanes)), axis=1, dtype=np.int32)
    return torch.from_numpy(work), batch.positions.int().contiguous(), int(spans.counts.sum())


@kernel
def _attend(
    item: Value,
    work: Value,
    queries: Value,
    positions: Value,
    block_table: Value,
    cache: Value,
    sinks: Value,
    slopes: Value,
    out: Value,
    query_stride: Value,
    table_stride: Value,
    plane_stride: Value,
    block_stride: Value,
    window: Value,
    first_key: Value,
    *,
    types: tuple[torch.dtype, torch.dtype],
    shape: tuple[int, int, int, int],
    scale: float,
    cap: float,
    chunked: bool,
    has_sinks: bool,
    has_slopes: bool,
    lanes: int,
) -> None:
    heads, kv_heads, block_size, dim = shape
    group, kv_head = heads // kv_heads, item % kv_heads
    row, first, count = (
        (Pointer(work, torch.int32) + item // kv_heads * 3 + n).load() for n in range(3)
    )

    def query_of(lane: Value) -> tuple[Value, Value]:
        """The token and the head. Spare lanes repeat the last query."""
        query = first + minimum(lane, count - 1)
        return query // group, kv_head * group + query % group

    # Each lane's first and last key, its sink and its slope.
    bounds, extras = scratch(2 * lanes, torch.int32), scratch(2 * lanes)
    for lane in loop(0, lanes):
        token, head = query_of(lane)
        last = (Pointer(positions, torch.int32) + token).load()
        start = last - last % window if chunked else last - window + 1
        (bounds + lane).store(maximum(minimum(last, first_key), start))
        (bounds + lanes + lane).store(last)
        for plane, (is_given, given) in enumerate(((has_sinks, sinks), (has_slopes, slopes))):
            if is_given:
                (extras + plane * lanes + lane).store((Pointer(given) + head).load())
    asked, mixed = scratch(dim * lanes), scratch(dim * lanes)  # [dim, lanes]
    for at in loop(0, dim * lanes, lanes):
        (asked + at).store(full(0, lanes))
        (mixed + at).store(full(0, lanes))
    for lane in loop(0, count):
        token, head = query_of(lane)
        query = Pointer(queries, types[0]) + token * query_stride + head * dim
        for at in loop(0, dim):
            (asked + at * lanes + lane).store((query + at).load() * scale)

    table = Pointer(block_table, torch.int32) + row * table_stride
    firsts, lasts, end = (
        bounds.load(lanes),
        (bounds + lanes).load(lanes),
        (bounds + (2 * lanes - 1)).load(),
    )
    greatest = Variable(extras.load(lanes) if has_sinks else full(_NO_SCORE, lanes))
    mass, keys_values = Variable(full(has_sinks, lanes)), scratch(2 * _KEYS * dim)

    earliest = bounds.load()

    def vector_of(key: Value) -> Pointer:
        """No slot outside the keys is read: another sequence may have left a NaN there."""
        key = minimum(maximum(key, earliest), end)
        block = Pointer(cache, types[1]) + (table + key // block_size).load() * block_stride
        return block + (kv_head * block_size + key % block_size) * dim

    # Keys are grouped by their positions, so that a query's sums do not depend on its neighbours.
    for start in loop(earliest - earliest % _KEYS, end + 1, _KEYS):
        at_once = math.gcd(dim, lanes)
        for key in loop(0, _KEYS):
            source, later = vector_of(start + key), vector_of(start + key + _KEYS)
            for plane in range(2):
                for part in range(0, dim, at_once):
                    value = (source + plane_stride * plane + part).load(at_once)
                    (keys_values + (key + plane * _KEYS) * dim + part).store(value)
                    (later + plane_stride * plane + part).prefetch()
        scores = _scores(asked, keys_values, dim, lanes)
        for index, score in enumerate(scores):
            position = (start + index).cast("trunc", I32)
            if cap:
                score = full(cap, lanes) - full(2 * cap, lanes) / (exp(score * (2 / cap)) + 1)
            if has_slopes:
                score -= (extras + lanes).load(lanes) * (lasts - position).cast("sitofp", F32)
            scores[index] = where((firsts <= position) & (lasts >= position), score, -math.inf)
        _mix(scores, keys_values + _KEYS * dim, greatest, mass, mixed, dim)

    for at in loop(0, dim * lanes, lanes):
        (mixed + at).store((mixed + at).load(lanes) / mass.get())
    for lane in loop(0, count):
        token, head = query_of(lane)
        for at in loop(0, dim):
            result = (mixed + at * lanes + lane).load()
            (Pointer(out, types[0]) + (token * heads + head) * dim + at).store(result)


def _scores(asked: Pointer, keys: Pointer, dim: int, lanes: int) -> list[Value]:
    sums = [Variable(full(0, lanes)) for _ in range(_KEYS)]
    for at in loop(0, dim):
        query = (asked + at * lanes).load(lanes)
        for key, each in enumerate(sums):
            each.set(fma(query, (keys + key * dim + at).load(), each.get()))
    return [each.get() for each in sums]


def _mix(
    scores: list[Value],
    values: Pointer,
    greatest: Variable,
    mass: Variable,
    mixed: Pointer,
    dim: int,
) -> None:
    """Adds the values to `mixed`. It and `mass` are relative to the greatest score so far."""
    before = greatest.get()
    lanes = before.lanes
    greatest.set(functools.reduce(maximum, scores, before))
    fading, weights = exp(before - greatest.get()), [exp(each - greatest.get()) for each in scores]
    mass.set(sum(weights, mass.get() * fading))
    for at in loop(0, dim):
        vector = (mixed + at * lanes).load(lanes) * fading
        for key, weight in enumerate(weights):
            vector = fma(weight, (values + key * dim + at).load(), vector)
        (mixed + at * lanes).store(vector)
