"""The absorbed form of latent attention: project the queries, attend, project the results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention.paged_triton import LOG2_E, NO_SCORE, WORK_WIDTH, merge_splits
from baton.kernels.latent.attention import LatentWeights
from baton.kernels.latent.plan import LatentBatch
from baton.kernels.latent.store_triton import (
    Pages,
    load_rotated,
    load_rows,
    offsets_of,
    padded,
    slots_of,
)
from baton.kernels.overlap_triton import await_previous, is_hopper, overlap, start_next

_PROJECTED = 64  # tokens and columns of one program


class Launch(NamedTuple):
    keys: int  # in one turn of the loop
    # A latent is read in pieces of this many values. Whole, it would be wider than a warp's load,
    # and each thread would keep the addresses of half of the keys in its registers.
    piece: int
    warps: int
    stages: int


HOPPER = {2: Launch(64, 128, 4, 2), 1: Launch(32, 128, 8, 3)}  # by the bytes of a cached value
OTHER = Launch(16, 64, 4, 1)  # also for float32


@triton.jit
def multiply_rows(
    starts: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    column: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
) -> tl.tensor:
    """The outputs `column` of a matrix, for the vectors at `starts`, in float32."""
    STEP: tl.constexpr = 64 if weight.dtype.element_ty.primitive_bitwidth == 16 else 16
    result = tl.zeros([starts.shape[0], column.shape[0]], tl.float32)
    for base in range(0, INPUTS, STEP):
        inner = base + tl.arange(0, STEP)
        rows = tl.load(starts[:, None] + inner[None, :], live[:, None] & (inner < INPUTS), 0.0)
        at = inner[:, None] * INPUT_STRIDE + column[None, :] * OUTPUT_STRIDE
        matrix = tl.load(weight + at, (inner < INPUTS)[:, None] & (column < OUTPUTS), 0.0)
        result = tl.dot(rows.to(matrix.dtype), matrix, result, input_precision="ieee")
    return result


@triton.jit(do_not_specialize=["tokens", "count"])
def _project_heads(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    head_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiplies some of the listed tokens by some columns of one head's matrix."""
    start_next(OVERLAP)
    entry, head = tl.program_id(2) * TILE + tl.arange(0, TILE), tl.program_id(1)
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = tl.load(tokens + entry, entry < count, 0).to(tl.int64) - 1
    await_previous(OVERLAP)
    if tl.max(token) >= 0:
        result = multiply_rows(
            x + token * x_strides[0] + head * x_strides[1], token >= 0, weight + head * head_stride,
            column, INPUTS, OUTPUTS, INPUT_STRIDE, OUTPUT_STRIDE,
        )  # fmt: skip
        target = out + (token * out_stride + head * OUTPUTS)[:, None] + column[None, :]
        tl.store(target, result, (token >= 0)[:, None] & (column < OUTPUTS))


@triton.jit
def _key_slots(
    table: tl.tensor, key: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    """The cache slots of `key`. With `TOP_K`, `table` lists slots and not blocks."""
    return slots_of(table, key, end, 1 if TOP_K else BLOCK_SIZE)


@triton.jit
def _load_pieces(
    starts: tl.tensor, live: tl.tensor, like: tl.tensor, SIZE: tl.constexpr, PIECE: tl.constexpr
) -> tl.tuple:
    """`load_rows`, cut into pieces, in the type that `like` points to."""
    pieces = ()
    for at in tl.static_range(0, SIZE, PIECE):
        column = at + tl.arange(0, PIECE)[None, :]
        piece = tl.load(starts[:, None] + column, live[:, None] & (column < SIZE), 0.0)
        pieces += (piece.to(like.dtype.element_ty),)  # type: ignore[assignment]
    return pieces


@triton.jit
def _store_pieces(
    starts: tl.tensor, pieces: tl.tuple, total: tl.tensor, live: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Stores the columns of transposed pieces, each divided by its `total`."""
    PIECE: tl.constexpr = pieces[0].shape[0]
    for index in tl.static_range(len(pieces)):
        value = index * PIECE + tl.arange(0, PIECE)[:, None]
        tl.store(starts[None, :] + value, pieces[index] / total[None, :], live & (value < SIZE))


@triton.jit(do_not_specialize=["positions", "work", "heads", "group", "lines"])
def _attend_absorbed(
    queries: tl.tensor,
    query_strides: tl.tuple,
    rotations: tl.tensor,
    mixed: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    block_table: tl.tensor,
    row_stride: tl.tensor,
    positions: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    lines: tl.tensor,
    HIDES_FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    FIXED: tl.constexpr,
    ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes one work item for `group` heads. An unsplit result replaces its query in `mixed`.

    Scores are `[keys, lines]`, not the reverse: a product on Hopper has at least 64 rows, which the
    keys and the latent's values fill, and a rank's few heads would not.
    """
    start_next(OVERLAP)
    groups = tl.cdiv(heads, group)
    work += tl.program_id(0) // groups * WORK_WIDTH
    row, first, count = tl.load(work), tl.load(work + 1), tl.load(work + 2)
    split, splits = tl.load(work + 3), tl.load(work + 4)
    if count == 0:
        await_previous(OVERLAP)
        return

    line = tl.arange(0, HEIGHT)
    token = (first + line // group).to(tl.int64)
    head = tl.program_id(0) % groups * group + line % group
    live = (line // group < count) & (head < heads)
    position = tl.load(positions + token, live, 0)
    context = tl.load(positions + first + count - 1) + 1
    if HIDES_FIRST:
        first_slot = tl.load(block_table + row.to(tl.int64) * row_stride) * BLOCK_SIZE
        hidden = tl.where(position > 0, first_slot, -1)
    if TOP_K:
        context, row = tl.minimum(context, TOP_K), first
    share = tl.cdiv(context, splits * KEYS) * KEYS
    start = split * share
    end = tl.minimum(start + share, context)
    last = tl.minimum(position, end - 1)
    table += row.to(tl.int64) * table_stride

    await_previous(OVERLAP)
    own = mixed + (token * groups * group + head) * FIXED
    query = _load_pieces(own, live, mixed, FIXED, PIECE)
    rotary = queries + token * query_strides[0] + head * query_strides[1]
    turned = load_rotated(rotary, live, rotations, position, ROTARY).to(query[0].dtype)
    weighted = [tl.zeros([PIECE, HEIGHT], tl.float32) for _ in query]
    totals, peak = tl.zeros([KEYS, HEIGHT], tl.float32), tl.full([HEIGHT], NO_SCORE, tl.float32)
    # Slots are looked up a turn early, so that the loads of latents do not wait for the table.
    slot = _key_slots(table, start + tl.arange(0, KEYS), end, BLOCK_SIZE, TOP_K)
    for base in range(start, end, KEYS):
        key = base + tl.arange(0, KEYS)
        vectors = cache + offsets_of(slot, BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE)
        own_slot, slot = slot, _key_slots(table, key + KEYS, end, BLOCK_SIZE, TOP_K)
        latents = _load_pieces(vectors, key < end, mixed, FIXED, PIECE)
        shared = load_rows(vectors + FIXED, key < end, ROTARY).to(turned.dtype)
        score = tl.dot(shared, turned.T, input_precision="ieee")
        for index in tl.static_range(len(query)):
            score = tl.dot(latents[index], query[index].T, score, input_precision="ieee")
        score = tl.where(key[:, None] <= last[None, :], score * scale, -float("inf"))
        if HIDES_FIRST:
            score = tl.where(own_slot[:, None] != hidden[None, :], score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 0))
        weight, shrink = tl.exp2(score - new_peak[None, :]), tl.exp2(peak - new_peak)[None, :]
        totals, rounded = totals * shrink + weight, weight.to(turned.dtype)
        shrunk, sums = [each * shrink for each in weighted], ()
        for index in tl.static_range(len(query)):
            piece = tl.dot(latents[index].T, rounded, shrunk[index], input_precision="ieee")
            sums += (piece,)  # type: ignore[assignment]
        weighted, peak = sums, new_peak  # type: ignore[assignment]

    total = tl.maximum(tl.sum(totals, 0), 1e-30)  # a split may hold no key that this line sees
    if splits == 1:
        _store_pieces(own, weighted, total, live, FIXED)
    else:
        partial = tl.program_id(0) * lines + line
        _store_pieces(partials + partial * FIXED, weighted, total, live, FIXED)
        tl.store(log_totals + partial, peak + tl.log2(total), live)


def attend_absorbed(
    queries: Tensor,
    cache: Tensor,
    weights: LatentWeights,
    batch: LatentBatch,
    mixed: Tensor,
    out: Tensor,
) -> None:
    """Fills `out`, `[tokens, heads, value_dim]`, for the batch's absorbed tokens.

    `mixed` is scratch memory for a latent of each token and head, with heads in whole groups.
    """
    (up, key_dim, rotations, scale, hides_first), work = weights, batch.work
    tiling, groups, rank = batch.tiling.absorbed, batch.tiling.head_groups, up.shape[2]
    lines = tiling.split_items * groups * tiling.short_height
    partials = queries.new_empty(lines, rank, dtype=torch.float32)
    totals = queries.new_empty(lines, dtype=torch.float32)
    table = batch.selected if batch.tiling.top_k else batch.block_table
    assert table is not None
    is_tuned = is_hopper(queries.device) and queries.element_size() == 2
    launch = HOPPER[cache.element_size()] if is_tuned else OTHER

    _project(queries, up[:, :key_dim], mixed, work.tokens)
    _attend_absorbed[(len(work.items) * groups,)](
        *(queries[..., key_dim:], queries.stride()[:2], rotations, mixed, cache),
        *(table, table.stride(0), batch.block_table, batch.block_table.stride(0)),
        *(batch.positions, work.items, partials, totals),
        *(LOG2_E.value * scale, len(up), tiling.group, tiling.short_height, hides_first),
        *(batch.tiling.top_k, padded(tiling.short_height), launch.keys, launch.piece),
        **Pages.of(cache, rotations),
        **overlap(queries),
        num_warps=launch.warps,
        num_stages=launch.stages,
    )
    merge_splits(partials, totals, work.merges, mixed, tiling)
    _project(mixed, up[:, key_dim:].mT, out, work.tokens)


def _project(x: Tensor, weight: Tensor, out: Tensor, tokens: Tensor) -> None:
    """`out[t, h] = x[t, h, :inputs] @ weight[h]`, for the tokens of `LatentWork.tokens`."""
    heads, inputs, outputs = weight.shape
    grid = triton.cdiv(outputs, _PROJECTED), heads, triton.cdiv(len(tokens), _PROJECTED)
    _project_heads[grid](
        *(x, x.stride()[:2], weight, weight.stride(0), out, out.stride(0), tokens, len(tokens)),
        *(inputs, outputs, *weight.stride()[1:], _PROJECTED),
        **overlap(x),
    )
