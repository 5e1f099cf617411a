"""Paged attention whose result for a token is the same in any tile, and with any number of splits.

A context is cut into segments at fixed positions. Each has a softmax of its own, and those are
joined from first to last. One program does that in registers, or else `_join` does it with the same
operations. Keys that a token does not see add exact zeros, so its neighbours in a tile do not
matter. The compiler may fuse no operations here, since it might fuse otherwise in another variant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention.paged_triton import (
    LOG2_E,
    NO_SCORE,
    WORK_WIDTH,
    look_up_blocks,
    past_block,
    read_merge,
    window_start,
)
from baton.kernels.attention.plan import AttentionBatch, Scoring
from baton.kernels.overlap_triton import await_previous, is_hopper, overlap, start_next

# The first segments have 2**8 keys. From the 16th on, each doubling of the position has 2**3.
LEAST_SHIFT, OCTAVE_SHIFT = tl.constexpr(8), tl.constexpr(3)
_ONE_BITS = tl.constexpr(0x3F800000)
_JOINED_AT_ONCE = tl.constexpr(8)
_JOIN_LANES = 64
_MOST_COLUMNS = 128  # of the result, in one program, which has two accumulators


class Launch(NamedTuple):
    height: int  # 64 lines for each four warps, so that all tiles use one kind of instruction
    keys: int  # in one turn of the loop. It sets the order of the sums, so all tiles have the same
    stages: int


def launch_config(queries: Tensor, tall: bool) -> Launch:
    row_bytes, hopper = queries.shape[2] * queries.element_size(), is_hopper(queries.device)
    if row_bytes <= 256:
        return Launch(128 if tall else 64, 64, 3 if hopper else 2)
    return Launch(64, 32, 3) if hopper and row_bytes <= 512 else Launch(64, 16, 1)


def num_segments(context: int) -> int:
    shift = max(context.bit_length() - 1 - OCTAVE_SHIFT.value, LEAST_SHIFT.value)
    return int((context >> shift) + ((shift - LEAST_SHIFT.value) << OCTAVE_SHIFT.value) + 1)


@triton.jit
def _segment(position: tl.tensor) -> tl.tuple:
    """The number of the segment that holds a position, that segment's start, and its length."""
    octave = (tl.cast(position, tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    shift = tl.maximum(octave - OCTAVE_SHIFT, LEAST_SHIFT)
    whole = tl.cast(position, tl.int32) >> shift
    return (
        whole + ((shift - LEAST_SHIFT) << OCTAVE_SHIFT),
        whole << shift,
        tl.full([], 1, tl.int32) << shift,
    )


@triton.jit
def _exact_sum(weight: tl.tensor) -> tl.tensor:
    """Adds each line's weights, from 0 to 1, as multiples of 2**-23. So their order is free."""
    units = (weight + 1.0).to(tl.int32, bitcast=True) - _ONE_BITS
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _empty(LINES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A softmax of no keys: the weighted values, the sum of the weights, and the highest score."""
    total = tl.zeros([LINES], tl.float32)
    return tl.zeros([LINES, COLUMNS], tl.float32), total, total + NO_SCORE


@triton.jit
def _before_keys(
    sinks: tl.tensor, head: tl.tensor, LINES: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    weighted, total, peak = _empty(LINES, COLUMNS)
    if sinks is not None:
        total, peak = total + 1.0, tl.load(sinks + head) * LOG2_E
    return weighted, total, peak


@triton.jit
def _joined(earlier: tl.tuple, later: tl.tuple) -> tl.tuple:
    """Two softmaxes as one. If either is empty, that is exactly the other."""
    peak = tl.maximum(earlier[2], later[2])
    first, second = tl.exp2(earlier[2] - peak), tl.exp2(later[2] - peak)
    shrink = tl.broadcast_to(first[:, None], earlier[0].shape)
    weighted = tl.fma(earlier[0], shrink, later[0] * second[:, None])
    return weighted, tl.fma(earlier[1], first, later[1] * second), peak


@triton.jit
def _fold_keys(
    done: tl.tuple,
    current: tl.tuple,
    query: tl.tensor,
    position: tl.tensor,
    bounds: tl.tuple,
    sources: tl.tuple,
    first_column: tl.tensor,
    scale: tl.tensor,
    slope: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    JOINS: tl.constexpr,
) -> tl.tuple:
    """Takes the keys from `start` to `stop` into `current`.

    With `JOINS` they may lie in several segments, and each but the last joins `done`.
    """
    start, stop, earliest = bounds
    table, keys, values = sources
    weighted, total, peak = current
    column = tl.arange(0, query.shape[1])[None, :]
    own = first_column + tl.arange(0, weighted.shape[1])[None, :]
    block = look_up_blocks(table, start, stop, BLOCK_SIZE, KEYS)
    for base in range(start, stop, KEYS):
        key = base + tl.arange(0, KEYS)
        has_key, has_value = column < DIM, own < DIM
        if MASKED:  # other slots may hold a NaN
            exists = ((key < stop) & (key >= earliest))[:, None]
            has_key, has_value = has_key & exists, has_value & exists
        within = past_block(base, BLOCK_SIZE, KEYS) % BLOCK_SIZE * DIM
        at = (block.to(tl.int64) * BLOCK_STRIDE + within)[:, None]
        block = look_up_blocks(table, base + KEYS, stop, BLOCK_SIZE, KEYS)
        score = tl.dot(query, tl.load(keys + at + column, has_key, 0.0).T, input_precision="ieee")
        if CAP > 0:
            score = tl.sigmoid(score * (2 / CAP)) * (2 * CAP) - CAP
        if slope is not None:
            score += slope[:, None] * (key[None, :] - position[:, None])
        if MASKED:
            seen = key[None, :] <= position[:, None]
            if FIRST_KEY > 0:
                seen &= key[None, :] >= tl.minimum(position, FIRST_KEY)[:, None]
            if WINDOW > 0:
                seen &= key[None, :] >= window_start(position, WINDOW, CHUNKED)[:, None]
            score = tl.where(seen, score, -float("inf"))
        if JOINS and _segment(base)[1] == base:
            # The sums stay: with no peak, they will count for nothing. To clear them here would
            # make the compiler wait for each instruction of the tensor cores.
            done = _joined(done, (weighted, total, peak))
            peak = tl.full(peak.shape, NO_SCORE, tl.float32)
        new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
        weight = tl.exp2(tl.fma(score, scale, -new_peak[:, None]))
        shrink = tl.exp2(peak - new_peak)
        total, peak = tl.fma(total, shrink, _exact_sum(weight)), new_peak
        value = tl.load(values + at + own, has_value, 0.0)
        weighted *= shrink[:, None]
        weighted = tl.dot(weight.to(value.dtype), value, weighted, input_precision="ieee")
    return done, (weighted, total, peak)


@triton.jit(do_not_specialize=["positions", "work", "segments"])
def _attend_in_order(
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    plane_stride: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    work: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    segments: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor,
    sinks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    LINES: tl.constexpr,
    HEIGHT: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes `HEIGHT` of a work item's `LINES` and `COLUMNS` of their result, for one KV head."""
    start_next(OVERLAP)
    down: tl.constexpr = (LINES + HEIGHT - 1) // HEIGHT
    across: tl.constexpr = DIM_TILE // COLUMNS
    tile = tl.program_id(0) // (down * across)
    item, kv_head = tile // KV_HEADS, tile % KV_HEADS
    work += item * WORK_WIDTH
    row, first, count = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    split, splits = tl.load(work + 3), tl.load(work + 4)
    if count == 0:
        await_previous(OVERLAP)
        return

    line = tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)
    first_column = tl.program_id(0) % across * COLUMNS
    live = line // GROUP < count
    token = (first + line // GROUP).to(tl.int64)
    head = kv_head * GROUP + line % GROUP
    position = tl.load(positions + token, live, 0)

    # A split takes whole segments.
    lowest, context = tl.load(positions + first), tl.load(positions + first + count - 1) + 1
    earliest = 0
    if WINDOW > 0:
        earliest = tl.maximum(window_start(lowest, WINDOW, CHUNKED), 0)
    behind = earliest // KEYS * KEYS
    share = tl.cdiv(context - behind, splits)
    start = tl.maximum(_segment(tl.minimum(behind + split * share, context))[1], behind)
    end = _segment(tl.minimum(behind + (split + 1) * share, context))[1]
    end = tl.where(split + 1 == splits, context, end)

    keys = cache + kv_head * (BLOCK_SIZE * DIM)
    sources = block_table + row.to(tl.int64) * table_stride, keys, keys + plane_stride
    slope = None if slopes is None else tl.load(slopes + head) * LOG2_E / scale

    await_previous(OVERLAP)
    column = tl.arange(0, DIM_TILE)[None, :]
    inside = live[:, None] & (column < DIM)
    query = tl.load(queries + (token * query_stride + head * DIM)[:, None] + column, inside, 0.0)
    own = first_column + tl.arange(0, COLUMNS)[None, :]
    done, current = _before_keys(sinks, head, HEIGHT, COLUMNS), _empty(HEIGHT, COLUMNS)
    if partials is not None and splits > 1:
        # A split tile has at least two items, so half of its first one's number is its own.
        own_segments = ((item - split) // 2).to(tl.int64) * segments
        while start < end:
            segment, origin, length = _segment(start)
            bounds = tl.multiple_of(start, KEYS), tl.minimum(origin + length, end), earliest
            weighted, total, peak = _fold_keys(
                done, current, query, position, bounds, sources, first_column, scale, slope,
                BLOCK_STRIDE, BLOCK_SIZE, DIM, FIRST_KEY, WINDOW, CHUNKED, CAP, KEYS, True, False,
            )[1]  # fmt: skip
            partial = ((own_segments + segment) * KV_HEADS + kv_head) * LINES + line
            kept = partials + partial * (DIM + 16)
            tl.store(kept[:, None] + own, weighted, live[:, None] & (own < DIM))
            tl.store(kept + DIM, total, live)
            tl.store(kept + DIM + 1, peak, live)
            start = origin + length
        return

    if partials is None and FIRST_KEY + WINDOW == 0:
        # Every line of a tall tile sees the keys before its first token, so they need no mask.
        behind = lowest // KEYS * KEYS
        done, current = _fold_keys(
            done, current, query, position, (0, behind, 0), sources, first_column, scale, slope,
            BLOCK_STRIDE, BLOCK_SIZE, DIM, FIRST_KEY, WINDOW, CHUNKED, CAP, KEYS, False, True,
        )  # fmt: skip
    bounds = behind, context, earliest
    done, current = _fold_keys(
        done, current, query, position, bounds, sources, first_column, scale, slope,
        BLOCK_STRIDE, BLOCK_SIZE, DIM, FIRST_KEY, WINDOW, CHUNKED, CAP, KEYS, True, True,
    )  # fmt: skip
    done = _joined(done, current)
    target = out + ((token * (KV_HEADS * GROUP) + head) * DIM)[:, None] + own
    tl.store(target, done[0] / done[1][:, None], live[:, None] & (own < DIM))


@triton.jit(do_not_specialize=["segments", "positions", "merges", "count"])
def _join(
    partials: tl.tensor,
    segments: tl.tensor,
    positions: tl.tensor,
    merges: tl.tensor,
    count: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Joins the segments of one head, for every `num_programs`-th token up to the padding."""
    start_next(OVERLAP)
    merge, head = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    column = tl.arange(0, DIM_TILE)[None, :]
    token, item, splits, index = read_merge(merges, merge, count)
    await_previous(OVERLAP)
    while splits > 0:
        position = tl.load(positions + token)
        first, last = 0, _segment(position)[0]
        if WINDOW > 0:
            first = _segment(tl.maximum(window_start(position, WINDOW, CHUNKED), 0))[0]
        partial = ((item // 2).to(tl.int64) * segments * KV_HEADS + head // GROUP) * LINES
        partial += index * GROUP + head % GROUP
        done = _before_keys(sinks, head, 1, DIM_TILE)
        for base in range(first, last + 1, _JOINED_AT_ONCE):
            for ahead in tl.static_range(_JOINED_AT_ONCE):
                exists = base + ahead <= last
                source = partials + (partial + (base + ahead) * (KV_HEADS * LINES)) * (DIM + 16)
                weighted = tl.load(source[:, None] + column, exists & (column < DIM), 0.0)
                total = tl.load(source + DIM, exists, 0.0)
                done = _joined(done, (weighted, total, tl.load(source + DIM + 1, exists, NO_SCORE)))
        target = out + ((token.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM)[:, None] + column
        tl.store(target, done[0] / done[1][:, None], column < DIM)
        merge += tl.num_programs(0)
        token, item, splits, index = read_merge(merges, merge, count)


def paged_attention(
    queries: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring
) -> Tensor:
    (tokens, heads, dim), (_, _, kv_heads, block_size, _) = queries.shape, cache.shape
    tiling, dim_tile = batch.tiling, max(triton.next_power_of_2(dim), 16)
    scale, columns = scoring.scale or dim**-0.5, min(dim_tile, _MOST_COLUMNS)
    segments = num_segments(batch.block_table.shape[1] * block_size)
    out = queries.new_empty(tokens, heads * dim)
    options = {"enable_fp_fusion": False, **overlap(queries)}

    def attend(work: Tensor, lines: int, partials: Tensor | None) -> None:
        launch = launch_config(queries, tall=partials is None)
        parts = triton.cdiv(lines, launch.height) * dim_tile // columns
        _attend_in_order[(len(work) * kv_heads * parts,)](
            *(queries, queries.stride(0), cache, cache.stride(0)),
            *(batch.block_table, batch.block_table.stride(0), batch.positions, work),
            *(out, partials, segments, LOG2_E.value * scale, scoring.slopes, scoring.sinks),
            *(kv_heads, tiling.group, block_size, cache.stride(1), dim, dim_tile),
            *(scoring.first_key, scoring.window, scoring.chunked, scoring.cap / scale),
            *(lines, launch.height, columns, launch.keys),
            num_warps=launch.height // 16,
            num_stages=launch.stages,
            **options,
        )

    if len(batch.tall):
        attend(batch.tall, tiling.tall_height, None)
    if len(batch.short):
        # A line holds a segment's weighted values, then its total and its peak.
        shape = tiling.split_items // 2, segments, kv_heads, tiling.short_height, dim + 16
        partials = queries.new_empty(shape, dtype=torch.float32)
        attend(batch.short, tiling.short_height, partials)
    if len(batch.short) and len(batch.merges):
        _join[(min(len(batch.merges), _JOIN_LANES), heads)](
            *(partials, segments, batch.positions, batch.merges, len(batch.merges)),
            *(scoring.sinks, out, kv_heads, tiling.group, dim, dim_tile),
            *(scoring.window, scoring.chunked, tiling.short_height),
            num_warps=1,
            **options,
        )
    return out
