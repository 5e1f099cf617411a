"""The Triton twin of `paged`: one kernel for every query length, and a merge of splits."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention import plan
from baton.kernels.attention.plan import AttentionBatch, Scoring, Tiling
from baton.kernels.overlap_triton import (
    await_inputs,
    await_previous,
    end_after_previous,
    has_little_shared_memory,
    is_hopper,
    overlap,
    start_next,
)

WORK_WIDTH = tl.constexpr(plan.WORK_WIDTH)
MERGE_WIDTH = tl.constexpr(plan.MERGE_WIDTH)
# Finite, so that a row that has met no key yet subtracts it from -inf without making a NaN.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
_MOST_FLOAT16, _MOST_FP8 = tl.constexpr(65504.0), tl.constexpr(448.0)
# A large batch's merges are mostly padding, which should not cost a program each.
_MERGE_LANES = 64
_MERGE_SPLITS = 16  # in one turn of the loop
# With no more, a short program of `_USUAL` shares a processor of Hopper with a tall one.
_REGISTERS_BESIDE_TALL = 160


class Launch(NamedTuple):
    keys: int  # in one turn of the loop
    warps: int
    stages: int
    # A tall tile of very wide heads fits no one program, so several share it.
    row_parts: int = 1
    value_parts: int = 1  # each computes all scores, and a part of the result's columns
    fp8_scores: bool = False  # True if queries meet FP8 keys on the FP8 tensor cores


# For 16-bit heads on Hopper, the launches for short tiles and for tall ones: usually, and by size.
_USUAL = Launch(64, 4, 3), Launch(64, 8, 3)
WIDE = {
    256: (Launch(32, 4, 3), Launch(64, 8, 2)),
    512: (Launch(32, 8, 3), Launch(32, 8, 2, value_parts=2)),
}


def launch_config(queries: Tensor, cache: Tensor, height: int, tall: bool) -> Launch:
    """The tile for a batch. Cards other than Hopper get one that fits their shared memory."""
    dim, device = queries.shape[-1], queries.device
    if dim in WIDE and queries.element_size() == 2 and is_hopper(device):
        return WIDE[dim][tall]
    if dim > 256:
        return Launch(16, 8, 1, row_parts=height // 32 if tall else 1)
    if dim * queries.element_size() > 256 or has_little_shared_memory(device):
        return Launch(16, 8 if tall else 4, 1)
    if is_hopper(device) and cache.element_size() == 1 and queries.element_size() == 2:
        return Launch(128, 8 if tall else 4, 3, fp8_scores=tall and dim > 16)
    return _USUAL[tall] if is_hopper(device) else _USUAL[tall]._replace(stages=2)


@triton.jit
def past_block(base: tl.tensor, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """The offsets of one iteration's keys from the start of their first block: often constants."""
    return tl.arange(0, KEYS) + (base % BLOCK_SIZE if KEYS % BLOCK_SIZE else 0)


@triton.jit
def look_up_blocks(
    table: tl.tensor, base: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    entry = table + past_block(base, BLOCK_SIZE, KEYS) // BLOCK_SIZE + base // BLOCK_SIZE
    return tl.load(entry, base + tl.arange(0, KEYS) < end, 0)


@triton.jit
def window_start(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The first key that a query sees. It is negative while a sliding window is not yet full."""
    return position - (position % WINDOW if CHUNKED else WINDOW - 1)


@triton.jit
def _in_fp8(query: tl.tensor) -> tl.tuple:
    """Two FP8 terms, whose sum is about as precise as bfloat16, and the factor of that sum."""
    unit = tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1), 1e-30)[:, None] / _MOST_FP8
    scaled = query.to(tl.float32) / unit
    high = scaled.to(tl.float8e4nv)
    return high, (scaled - high.to(tl.float32)).to(tl.float8e4nv), unit


@triton.jit
def _fold_keys(
    state: tl.tuple,
    query: tl.tensor,
    terms: tl.tuple,
    position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    earliest: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
) -> tl.tuple:
    """Online softmax, in base 2, over positions `start` to `end`.

    `CAP` and `slope` are in units of the bare product, before `scale`.
    """
    weighted, total, peak = state
    column = tl.arange(0, query.shape[1])[None, :]
    # Blocks are looked up a turn early, so that the loads of keys do not wait for the table.
    block = look_up_blocks(table, start, end, BLOCK_SIZE, KEYS)
    for base in range(start, end, KEYS):
        key = base + tl.arange(0, KEYS)
        inside = column < DIM
        if MASKED:
            inside &= (key < end)[:, None]
            if WINDOW > 0:  # blocks behind it belong to others, and may hold a NaN
                inside &= (key >= earliest)[:, None]
        within = (past_block(base, BLOCK_SIZE, KEYS) % BLOCK_SIZE * DIM)[:, None] + column
        at = (block.to(tl.int64) * BLOCK_STRIDE)[:, None] + within
        value_at, value_inside = at, inside
        if weighted.shape[1] < query.shape[1]:  # `values` points at this program's first column
            row = past_block(base, BLOCK_SIZE, KEYS) % BLOCK_SIZE * DIM
            within = row[:, None] + tl.arange(0, weighted.shape[1])[None, :]
            value_at = (block.to(tl.int64) * BLOCK_STRIDE)[:, None] + within
            value_inside = ((key < end) & (key >= earliest))[:, None]
        block = look_up_blocks(table, base + KEYS, end, BLOCK_SIZE, KEYS)
        stored = tl.load(keys + at, inside, 0.0)
        if terms is None:
            score = tl.dot(query, stored.to(query.dtype).T, input_precision="ieee")
        else:
            score = tl.dot(terms[0], stored.T, tl.dot(terms[1], stored.T)) * terms[2]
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
        new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
        weight = tl.exp2(score * scale - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(weight, 1)
        value = tl.load(values + value_at, value_inside, 0.0).to(query.dtype)
        weighted *= shrink[:, None]
        weighted = tl.dot(weight.to(value.dtype), value, weighted, input_precision="ieee")
        peak = new_peak
    return weighted, total, peak


@triton.jit(do_not_specialize=["positions", "work", "tall_items"])
def _attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    plane_stride: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    positions: tl.tensor,
    work: tl.tensor,
    tall_items: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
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
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    ROW_PARTS: tl.constexpr,
    VALUE_PARTS: tl.constexpr,
    FP8_SCORES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes one work item for one KV head. Only short tiles, which have `partials`, split.

    Short tiles need nothing of the `tall_items` that were launched just before them. So they read
    their keys while those compute.
    """
    beside = False
    if partials is not None:
        start_next(OVERLAP)
        beside = tall_items > 0
    # The programs that share a tile are neighbours, so that they find its keys in the L2 cache.
    tile = tl.program_id(0) // (ROW_PARTS * VALUE_PARTS)
    item, kv_head = tile // KV_HEADS, tile % KV_HEADS
    work += item * WORK_WIDTH
    row, first, count = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    split, splits = tl.load(work + 3), tl.load(work + 4)
    skipped, prefix = 0, 0
    if partials is not None:
        skipped, prefix = tl.load(work + 5), tl.load(work + 6)
    if count == 0:
        await_inputs(beside, OVERLAP)
        end_after_previous(beside, OVERLAP)
        return

    line = tl.arange(0, HEIGHT)
    if ROW_PARTS > 1:
        line += tl.program_id(0) // VALUE_PARTS % ROW_PARTS * HEIGHT
    live = line // GROUP < count
    token = (first + line // GROUP).to(tl.int64)
    head = kv_head * GROUP + line % GROUP
    column = tl.arange(0, DIM_TILE)[None, :]
    inside = live[:, None] & (column < DIM)
    position = tl.load(positions + token, live, 0)

    context = tl.load(positions + first + count - 1) + 1
    earliest = 0
    if WINDOW > 0:
        earliest = tl.maximum(window_start(tl.load(positions + first), WINDOW, CHUNKED), 0)
    behind = earliest // KEYS * KEYS
    if partials is not None:
        if WINDOW > 0:  # such rows share no blocks for certain, so each reads its whole window
            context = tl.where(prefix > 0, behind, context)
        else:
            behind = skipped // KEYS * KEYS
            # The position of a row that has just ended is 0.
            context = tl.where(prefix > 0, prefix, tl.maximum(context, behind))
    share = tl.cdiv(context - behind, splits * KEYS) * KEYS
    start = behind + split * share
    end = tl.minimum(start + share, context)
    table = block_table + row.to(tl.int64) * table_stride
    keys = cache + kv_head * (BLOCK_SIZE * DIM)
    values = keys + plane_stride
    if VALUE_PARTS > 1:
        tl.static_assert(DIM == DIM_TILE)
        first_column = tl.program_id(0) % VALUE_PARTS * (DIM // VALUE_PARTS)
        values += first_column
    slope = None if slopes is None else tl.load(slopes + head) * LOG2_E / scale

    await_inputs(beside, OVERLAP)
    if partials is None:
        start_next(OVERLAP)
    query = tl.load(queries + (token * query_stride + head * DIM)[:, None] + column, inside, 0.0)
    terms = _in_fp8(query) if FP8_SCORES else None
    if query.dtype.is_bf16() and cache.dtype.element_ty.is_fp8():
        # One instruction widens two FP8 numbers to float16, and bfloat16 takes several more.
        query = tl.clamp(query.to(tl.float32), -_MOST_FLOAT16, _MOST_FLOAT16).to(tl.float16)
    total = tl.zeros([HEIGHT], tl.float32)
    peak = total + NO_SCORE
    if sinks is not None:  # the first split counts the sink, so the merge needs to know nothing
        total = tl.where(split + prefix == 0, 1.0, total)
        peak = tl.where(split + prefix == 0, tl.load(sinks + head) * LOG2_E, peak)
    state = tl.zeros([HEIGHT, DIM_TILE // VALUE_PARTS], tl.float32), total, peak
    if partials is None and FIRST_KEY + WINDOW == 0:
        # Every line of a tall tile sees the keys before its first token, so they need no mask.
        diagonal = tl.load(positions + first) // KEYS * KEYS
        state = _fold_keys(
            state, query, terms, position, start, diagonal, earliest, table, keys, values, scale,
            slope, BLOCK_STRIDE, BLOCK_SIZE, DIM, FIRST_KEY, WINDOW, CHUNKED, CAP, KEYS, False,
        )  # fmt: skip
        start = diagonal
    weighted, total, peak = _fold_keys(
        state, query, terms, position, start, end, earliest, table, keys, values, scale, slope,
        BLOCK_STRIDE, BLOCK_SIZE, DIM, FIRST_KEY, WINDOW, CHUNKED, CAP, KEYS, True,
    )  # fmt: skip

    total = tl.maximum(total, 1e-30)  # a split may hold no key that this line sees
    result = weighted / total[:, None]
    if VALUE_PARTS > 1:
        column, inside = first_column + tl.arange(0, DIM // VALUE_PARTS)[None, :], live[:, None]
    target = out + ((token * (KV_HEADS * GROUP) + head) * DIM)[:, None] + column
    is_part = splits + skipped + prefix > 1
    tl.store(target, result, inside & ~is_part)
    if partials is not None:
        partial = tl.program_id(0) * HEIGHT + line
        tl.store(partials + partial[:, None] * DIM + column, result, inside & is_part)
        tl.store(log_totals + partial, peak + tl.log2(total), live & is_part)
    end_after_previous(beside, OVERLAP)


@triton.jit
def read_merge(merges: tl.tensor, merge: tl.tensor, count: tl.tensor) -> tl.tuple:
    at, inside = merges + merge * MERGE_WIDTH, merge < count
    token, item = tl.load(at, inside, 0), tl.load(at + 1, inside, 0)
    return token, item, tl.load(at + 2, inside, 0), tl.load(at + 3, inside, 0)


@triton.jit
def _read_prefix_merge(merges: tl.tensor, merge: tl.tensor, count: tl.tensor) -> tl.tuple:
    at, inside = merges + merge * MERGE_WIDTH + 4, merge < count
    return tl.load(at, inside, 0), tl.load(at + 1, inside, 0), tl.load(at + 2, inside, 0)


@triton.jit(do_not_specialize=["merges", "count"])
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    merges: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merges the splits of one head, for every `num_programs`-th token up to the padding."""
    start_next(OVERLAP)
    merge = tl.program_id(0)
    head, column = tl.program_id(1), tl.arange(0, DIM_TILE)
    token, item, splits, index = read_merge(merges, merge, count)
    prefix_item, prefix_splits, prefix_index = _read_prefix_merge(merges, merge, count)
    await_previous(OVERLAP)
    while splits > 0:
        parts = splits + prefix_splits
        weighted, total = tl.zeros([DIM_TILE], tl.float32), 0.0
        peak = tl.full([], NO_SCORE, tl.float32)
        for base in range(0, parts, SPLITS):
            part = base + tl.arange(0, SPLITS)[:, None]
            source = part + tl.where(part < splits, item, prefix_item - splits)
            line = tl.where(part < splits, index, prefix_index) * GROUP + head % GROUP
            partial = (source * KV_HEADS + head // GROUP) * HEIGHT + line
            inside = (part < parts) & (column < DIM)[None, :]
            results = tl.load(partials + partial * DIM + column[None, :], inside, 0.0)
            log_total = tl.load(log_totals + partial, part < parts, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(log_total))
            weight, shrink = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak)
            weighted = weighted * shrink + tl.sum(results * weight, 0)
            total, peak = total * shrink + tl.sum(weight), new_peak
        target = out + (token.to(tl.int64) * (KV_HEADS * GROUP) + head) * DIM + column
        tl.store(target, weighted / total, column < DIM)
        merge += tl.num_programs(0)
        token, item, splits, index = read_merge(merges, merge, count)
        prefix_item, prefix_splits, prefix_index = _read_prefix_merge(merges, merge, count)


def paged_attention(
    queries: Tensor, cache: Tensor, batch: AttentionBatch, scoring: Scoring
) -> Tensor:
    tokens, heads, dim = queries.shape
    _, _, kv_heads, block_size, _ = cache.shape
    tiling, dim_tile = batch.tiling, max(triton.next_power_of_2(dim), 16)
    scale = scoring.scale or dim**-0.5
    # The rows of padding tokens stay unwritten. No product mixes rows, so they harm nothing.
    out = queries.new_empty(tokens, heads * dim)

    def attend(work: Tensor, height: int, partials: Tensor | None, totals: Tensor | None) -> None:
        launch = launch_config(queries, cache, height, tall=partials is None)
        shares = launch == _USUAL[0] and len(batch.tall) > 0
        _attend[(len(work) * kv_heads * launch.row_parts * launch.value_parts,)](
            *(queries, queries.stride(0), cache, cache.stride(0)),
            *(batch.block_table, batch.block_table.stride(0), batch.positions),
            *(work, len(batch.tall)),
            *(out, partials, totals, LOG2_E.value * scale, scoring.slopes, scoring.sinks),
            *(kv_heads, tiling.group, block_size, cache.stride(1), dim, dim_tile),
            *(scoring.first_key, scoring.window, scoring.chunked, scoring.cap / scale),
            *(height // launch.row_parts, launch.keys, launch.row_parts, launch.value_parts),
            launch.fp8_scores,
            num_warps=launch.warps,
            num_stages=launch.stages,
            **({"maxnreg": _REGISTERS_BESIDE_TALL} if shares else {}),
            **overlap(queries),
        )

    if len(batch.tall):
        attend(batch.tall, tiling.tall_height, None, None)
    if len(batch.short):
        lines = len(batch.short) * kv_heads * tiling.short_height
        partials = queries.new_empty(lines, dim, dtype=torch.float32)
        totals = queries.new_empty(lines, dtype=torch.float32)
        attend(batch.short, tiling.short_height, partials, totals)
        merge_splits(partials, totals, batch.merges, out.view(tokens, heads, dim), tiling)
    return out


def merge_splits(
    partials: Tensor, log_totals: Tensor, merges: Tensor, out: Tensor, tiling: Tiling
) -> None:
    """Joins the results of split tiles into `out`, which is a dense `[tokens, heads, dim]`."""
    _, heads, dim = out.shape
    dim_tile = max(triton.next_power_of_2(dim), 16)
    if len(merges):
        _merge[(min(len(merges), _MERGE_LANES), heads)](
            *(partials, log_totals, merges, len(merges), out),
            *(heads // tiling.group, tiling.group, dim, dim_tile),
            *(tiling.short_height, _MERGE_SPLITS),
            num_warps=4 if dim > 256 else 1,
            **overlap(out),
        )
