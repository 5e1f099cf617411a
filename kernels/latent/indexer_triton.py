"""The Triton twin of `indexer`: score every key, then find each token's best without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.latent.plan import LatentBatch
from baton.kernels.latent.store_triton import (
    Pages,
    load_rotated,
    load_rows,
    offsets_of,
    padded,
    slots_of,
)
from baton.kernels.overlap_triton import is_hopper, processors

MOST_SCORES = 2**27  # held at once; a step with more takes its tokens in turns
_SEARCHED = 4096  # scores in one turn of a loop
LOWEST = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["head_weights", "rows", "positions"])
def _score_keys(
    queries: tl.tensor,
    query_stride: tl.tensor,
    head_weights: tl.tensor,
    rotations: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    scores: tl.tensor,
    score_stride: tl.tensor,
    HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    FIXED: tl.constexpr,
    ROTARY: tl.constexpr,
) -> None:
    """Writes a share of one token's scores, as integers in the same order."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    share = tl.cdiv(position + 1, tl.num_programs(1) * KEYS) * KEYS
    start = tl.program_id(1) * share
    end = tl.minimum(start + share, position + 1)
    if position < TOP_K or start >= end:  # all its keys are selected, or others score them
        return

    head = tl.arange(0, padded(HEADS))
    asked, live = queries + token * query_stride + head * (FIXED + ROTARY), head < HEADS
    fixed = load_rows(asked, live, FIXED)
    turned = load_rotated(asked + FIXED, live, rotations, position + 0 * head, ROTARY)
    turned = turned.to(fixed.dtype)
    weight = tl.load(head_weights + token * HEADS + head, live, 0.0).to(tl.float32)
    table = block_table + tl.load(rows + token).to(tl.int64) * table_stride
    slot = slots_of(table, start + tl.arange(0, KEYS), end, BLOCK_SIZE)
    for base in range(start, end, KEYS):
        key = base + tl.arange(0, KEYS)
        vectors = cache + offsets_of(slot, BLOCK_SIZE, BLOCK_STRIDE, SLOT_STRIDE)
        slot = slots_of(table, key + KEYS, end, BLOCK_SIZE)
        plain = load_rows(vectors, key < end, FIXED).to(fixed.dtype)
        rotary = load_rows(vectors + FIXED, key < end, ROTARY).to(fixed.dtype)
        products = tl.dot(plain, fixed.T, input_precision="ieee")
        products = tl.dot(rotary, turned.T, products, input_precision="ieee")
        bits = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1).to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(scores + token * score_stride + key, ordered, key < end)


@triton.jit
def _count_from(
    scores: tl.tensor, context: tl.tensor, least: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """How many scores are at least `least`, which is above `LOWEST`."""
    counts = tl.zeros([KEYS], tl.int32)
    for base in range(0, context, KEYS):
        key = base + tl.arange(0, KEYS)
        counts += (tl.load(scores + key, key < context, LOWEST) >= least).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["rows", "positions", "selected"])
def _select_keys(
    scores: tl.tensor,
    score_stride: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    selected: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Bisects for a bar that one token's best scores reach, and lists their slots by position."""
    token = tl.program_id(0).to(tl.int64)
    context = tl.load(positions + token) + 1
    scores += token * score_stride
    # `reached` scores are at least `bar`, and `above` of them at least `bar + 2 * gap`.
    bar, gap = tl.full([], LOWEST, tl.int64), tl.full([], 2**31, tl.int64)
    reached, above = context, 0 * context
    while (reached > TOP_K) & (gap > 0):
        count = _count_from(scores, context, (bar + gap).to(tl.int32), KEYS)
        is_enough = count >= TOP_K
        bar += tl.where(is_enough, gap, 0)
        reached, above = tl.where(is_enough, count, reached), tl.where(is_enough, above, count)
        gap //= 2

    # If too many still reach it, they tie at the bar, and the first of those fill what is left.
    room = tl.where(reached > TOP_K, TOP_K - above, TOP_K)
    table = block_table + tl.load(rows + token).to(tl.int64) * table_stride
    listed, least = 0 * context, bar.to(tl.int32)
    for base in range(0, context, KEYS):
        key = base + tl.arange(0, KEYS)
        score = tl.load(scores + key, (key < context) & (context > TOP_K), 0)
        ties = ((score == least) & (key < context)).to(tl.int32)
        is_taken = (score > least) & (key < context) | (ties > 0) & (tl.cumsum(ties, 0) <= room)
        place = listed + tl.cumsum(is_taken.to(tl.int32), 0) - 1
        slot = slots_of(table, key, context, BLOCK_SIZE)
        tl.store(selected + token * TOP_K + place, slot, is_taken)
        listed, room = listed + tl.sum(is_taken.to(tl.int32)), room - tl.sum(ties)


def select_keys(
    queries: Tensor, head_weights: Tensor, rotations: Tensor, cache: Tensor, batch: LatentBatch
) -> Tensor:
    (tokens, heads, _), top_k, device = queries.shape, batch.tiling.top_k, queries.device
    table, width = batch.block_table, batch.block_table.shape[1] * cache.shape[1]
    turn = min(max(MOST_SCORES // width, 1), tokens)
    scores = torch.empty(turn, width, dtype=torch.int32, device=device)
    selected = scores.new_empty(tokens, top_k)
    is_tuned = is_hopper(device) and queries.element_size() == 2
    for first in range(0, tokens, turn):
        own, count = slice(first, first + turn), min(turn, tokens - first)
        places = table, table.stride(0), batch.rows[own], batch.positions[own]
        _score_keys[(count, triton.cdiv(4 * processors(device), count))](
            *(queries[own], queries.stride(0), head_weights[own], rotations, cache, *places),
            *(scores, width, heads, top_k, 128 if is_tuned else 32),
            **Pages.of(cache, rotations),
            num_stages=2,
        )
        _select_keys[(count,)](
            scores, width, *places, selected[own], top_k, cache.shape[1], _SEARCHED, num_warps=8
        )
    return selected
