"""Paged attention that reads the cache where it lies.

An item is some queries that share a KV head: a token's heads, then the next token's. It goes
through their keys a chunk at a time, with a running softmax. A lane holds a key's score, or a
channel of an output, so vectors are full for any number of queries, in prompts and in decoding.
"""

import functools
import math
from collections.abc import Callable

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
    fold,
    from_lanes,
    full,
    integer,
    joined,
    loop,
    maximum,
    minimum,
    scratch,
    tiles,
    total,
    transposed,
    where,
)
from baton.kernels.cpu.threads import address, kernel

_QUERIES = 24  # of an item, which share the work of transposing its keys
_TILE = 3  # queries whose sums, of four vectors each, fit the registers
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
        planned = batch.derived["cpu"] = _plan(batch, heads // kv_heads)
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
        chunk=_chunk(),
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
def _chunk() -> int:
    """The keys that are scored at once: four of x86's vectors."""
    return 64 if host().has("avx512f") else 32


def _plan(batch: AttentionBatch, group: int) -> tuple[Tensor, Tensor, int]:
    """Each item's row, first query and count; the positions; and how many tokens the spans have.

    Query `n` of a KV head is that head's `n % group`th of token `n // group`.
    """
    assert batch.block_table.dtype == torch.int32
    spans = batch.spans
    span, index = expand(-(-spans.counts * group // _QUERIES))
    first = spans.starts[span] * group + index * _QUERIES
    left = spans.counts[span] * group - index * _QUERIES
    work = np.stack((spans.rows[span], first, np.minimum(left, _QUERIES)), axis=1, dtype=np.int32)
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
    chunk: int,
) -> None:
    heads, kv_heads, block_size, dim = shape
    group, kv_head = heads // kv_heads, item % kv_heads
    row, first, count = (
        (Pointer(work, torch.int32) + item // kv_heads * 3 + n).load() for n in range(3)
    )

    width, side = math.gcd(dim, chunk), math.gcd(dim, 8)  # of a vector of channels, and a square

    def place_of(query: Value) -> tuple[Value, Value]:
        """The token and the head."""
        return (first + query) // group, kv_head * group + (first + query) % group

    # By query. `mixed` and `masses` are relative to the greatest score so far.
    firsts, lasts = scratch(_QUERIES, torch.int32), scratch(_QUERIES, torch.int32)
    greatest, masses, fadings = (scratch(_QUERIES) for _ in range(3))
    asked, mixed, weights = (scratch(_QUERIES * size) for size in (dim, dim, chunk))
    for query in loop(0, count):
        token, head = place_of(query)
        last = (Pointer(positions, torch.int32) + token).load()
        start = last - last % window if chunked else last - window + 1
        (firsts + query).store(maximum(minimum(last, first_key), start))
        (lasts + query).store(last)
        sink = (Pointer(sinks) + head).load() if has_sinks else full(_NO_SCORE, 1)
        (greatest + query).store(sink)
        (masses + query).store(full(has_sinks, 1))
        source = Pointer(queries, types[0]) + token * query_stride + head * dim
        for at in loop(0, dim, width):
            (asked + query * dim + at).store((source + at).load(width) * scale)
            (mixed + query * dim + at).store(full(0, width))

    table = Pointer(block_table, torch.int32) + row * table_stride
    earliest, latest = firsts.load(), (lasts + (count - 1)).load()
    keys, addresses = scratch(dim * chunk), scratch(2 * chunk, torch.int64)

    def locate(start: Value) -> None:
        """Lists the addresses of a chunk's keys, and of the next chunk's.

        No slot outside the keys is read: another sequence may have left a NaN there.
        """
        for index in loop(0, 2 * chunk):
            key = minimum(maximum(start + index, earliest), latest)
            block = (table + key // block_size).load() * block_stride
            place = block + (kv_head * block_size + key % block_size) * dim
            (addresses + index).store(cache + place * types[1].itemsize)

    def vector_of(key: Value, plane: int) -> Pointer:
        found = Pointer((addresses + key).load(), types[1])
        return found + plane_stride if plane else found

    def prefetch(plane: int, element: Value, size: int) -> None:
        """Memory is quickest if asked in order, and a little in each turn of the long loops."""
        for line in range(0, size, 64 // types[1].itemsize):
            (vector_of(element // dim, plane) + element % dim + line).prefetch()

    def keys_of(channel: Value) -> Pointer:
        prefetch(1, channel * chunk, chunk)  # the chunk's values
        return keys + channel * chunk

    def values_of(at: Value, key: Value) -> Pointer:
        prefetch(0, (at + dim) * chunk + key * width, width)  # the next chunk's keys
        return vector_of(key, 1) + at

    def stage(size: Value) -> None:
        """Copies a chunk's keys as `[dim, chunk]`."""
        for key in loop(0, size, side):
            sources = [vector_of(key + each, 0) for each in range(side)]
            for at in loop(0, dim, side):
                square = transposed([(each + at).load(side) for each in sources])
                for channel, vector in enumerate(square):
                    (keys + (at + channel) * chunk + key).store(vector)

    def weigh(query: Value, start: Value) -> None:
        """Turns a query's scores into weights."""
        own, last = weights + query * chunk, (lasts + query).load().cast("trunc", I32)
        scores, before = own.load(chunk), (greatest + query).load()
        places = from_lanes([Value(I32(lane)) for lane in range(chunk)]) + start.cast("trunc", I32)
        if cap:
            scores = full(cap, 1) - full(2 * cap, 1) / (exp(scores * (2 / cap)) + 1)
        if has_slopes:
            slope = (Pointer(slopes) + place_of(query)[1]).load()
            scores -= slope * (last - places).cast("sitofp", F32)
        is_seen = (places >= (firsts + query).load().cast("trunc", I32)) & (places <= last)
        scores = where(is_seen, scores, -math.inf)
        top = maximum(before, fold(maximum, scores))
        fading, shares = exp(before - top), exp(scores - top)
        own.store(shares)
        (greatest + query).store(top)
        (fadings + query).store(fading)
        (masses + query).store(fma((masses + query).load(), fading, total(shares)))

    # Keys are grouped by their positions, so that a query's sums do not depend on its neighbours.
    for start in loop(earliest - earliest % chunk, latest + 1, chunk):
        locate(start)
        for element in loop(0, where(start <= earliest, integer(chunk * dim), 0), width):
            prefetch(0, element, width)  # no earlier chunk has asked for the first one's keys
        stage(size := minimum(latest + 1 - start, chunk))
        for top, rows in tiles(count, _TILE):
            sums = _sums([full(0, chunk)] * rows, asked + top * dim, dim, keys_of, integer(dim))
            for n, scores in enumerate(sums):
                (weights + (top + n) * chunk).store(scores)
        for query in loop(0, count):
            weigh(query, start)
        for at in loop(0, dim, width):
            values = functools.partial(values_of, at)
            for top, rows in tiles(count, _TILE):
                places = [mixed + (top + n) * dim + at for n in range(rows)]
                faded = [p.load(width) * (fadings + top + n).load() for n, p in enumerate(places)]
                sums = _sums(faded, weights + top * chunk, chunk, values, size)
                for place, vector in zip(places, sums, strict=True):
                    place.store(vector)

    for query in loop(0, count):
        token, head = place_of(query)
        for at in loop(0, dim, width):
            result = (mixed + query * dim + at).load(width) / (masses + query).load()
            (Pointer(out, types[0]) + (token * heads + head) * dim + at).store(result)


def _sums(
    before: list[Value], left: Pointer, stride: int, right: Callable[[Value], Pointer], terms: Value
) -> list[Value]:
    """`before` plus a matrix product, a vector for each row of `left`. `right` finds a row."""
    # A register at a time, so that the sums, a factor for each row and one vector just fit.
    lanes = min(before[0].lanes, _chunk() // 4)
    parts = range(0, before[0].lanes, lanes)
    sums = [[Variable(each.part(at, lanes)) for at in parts] for each in before]
    for term in loop(0, terms):
        source = right(term)
        factors = [(left + term + row * stride).load().spread(lanes) for row in range(len(sums))]
        for at, column in zip(parts, zip(*sums, strict=True), strict=True):
            vector = (source + at).load(lanes)
            for factor, each in zip(factors, column, strict=True):
                each.set(fma(vector, factor, each.get()))
    return [joined([each.get() for each in row]) for row in sums]
