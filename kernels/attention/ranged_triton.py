"""The Triton twin of `ranged`. It takes the work items of paged attention, but cuts up none."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention.paged_triton import LOG2_E, NO_SCORE, WORK_WIDTH
from baton.kernels.attention.plan import AttentionBatch
from baton.kernels.attention.ranged import KeyRanges

_FAR = tl.constexpr(2**30)  # beyond any position


@triton.jit(do_not_specialize=["work", "firsts", "ends", "distances"])
def _attend_ranges(
    queries: tl.tensor,
    query_stride: tl.tensor,
    cache: tl.tensor,
    plane_stride: tl.tensor,
    block_table: tl.tensor,
    table_stride: tl.tensor,
    work: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    biases: tl.tensor,
    distances: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Computes `HEIGHT` lines of one work item for one KV head. A line is a token's query head."""
    work += tl.program_id(0) * WORK_WIDTH
    kv_head, skipped = tl.program_id(1), tl.program_id(2) * HEIGHT
    count, split, prefix = tl.load(work + 2), tl.load(work + 3), tl.load(work + 6)
    if (count * GROUP <= skipped) | (split + prefix > 0):
        return

    line = skipped + tl.arange(0, HEIGHT)
    live = line < count * GROUP
    token = (tl.load(work + 1) + line // GROUP).to(tl.int64)
    head = kv_head * GROUP + line % GROUP
    first, end = tl.load(firsts + token, live, 0), tl.load(ends + token, live, 0)
    lowest = tl.min(tl.where(first < end, first, _FAR))
    highest = tl.max(tl.where(first < end, end, 0))

    column = tl.arange(0, DIM_TILE)[None, :]
    is_output = live[:, None] & (column < DIM)
    query = tl.load(queries + (token * query_stride + head * DIM)[:, None] + column, is_output, 0.0)
    table = block_table + tl.load(work).to(tl.int64) * table_stride
    keys = cache + kv_head * (BLOCK_SIZE * DIM)
    weighted, total = tl.zeros([HEIGHT, DIM_TILE], tl.float32), tl.zeros([HEIGHT], tl.float32)
    peak = total + NO_SCORE
    for base in range(lowest, highest, KEYS):
        key = base + tl.arange(0, KEYS)
        block = tl.load(table + key // BLOCK_SIZE, key < highest, 0).to(tl.int64)
        at = (block * BLOCK_STRIDE + key % BLOCK_SIZE * DIM)[:, None] + column
        inside = (key < highest)[:, None] & (column < DIM)
        turn = tl.load(keys + at, inside, 0.0).to(query.dtype)
        score = tl.dot(query, turn.T, input_precision="ieee") * scale
        seen = (key[None, :] >= first[:, None]) & (key[None, :] < end[:, None])
        if biases is not None:
            distance = tl.minimum(end[:, None] - 1 - key[None, :], distances - 1)
            score += tl.load(biases + head[:, None] * distances + distance, seen, 0.0)
        score = tl.where(seen, score * LOG2_E, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight, shrink = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * shrink + tl.sum(weight, 1), new_peak
        turn = tl.load(keys + plane_stride + at, inside, 0.0).to(query.dtype)
        weighted *= shrink[:, None]
        weighted = tl.dot(weight.to(turn.dtype), turn, weighted, input_precision="ieee")

    target = out + ((token * (tl.num_programs(1) * GROUP) + head) * DIM)[:, None] + column
    tl.store(target, weighted / tl.maximum(total, 1e-30)[:, None], is_output)


def ranged_attention(
    queries: Tensor,
    cache: Tensor,
    batch: AttentionBatch,
    ranges: KeyRanges,
    scale: float,
    biases: Tensor | None,
) -> Tensor:
    tokens, heads, dim = queries.shape
    _, _, kv_heads, block_size, _ = cache.shape
    tiling, dim_tile = batch.tiling, max(triton.next_power_of_2(dim), 16)
    keys = 16 if queries.dtype == torch.float32 else 64 if dim <= 64 else 32
    out = queries.new_empty(tokens, heads * dim)  # the rows of padding tokens stay unwritten
    # A tall tile is cut into short ones, so that one compiled kernel serves both.
    for work, height in (batch.tall, tiling.tall_height), (batch.short, tiling.short_height):
        if len(work):
            _attend_ranges[(len(work), kv_heads, height // tiling.short_height)](
                *(queries, queries.stride(0), cache, cache.stride(0)),
                *(batch.block_table, batch.block_table.stride(0), work, *ranges),
                *(biases, 0 if biases is None else biases.shape[1], out, float(scale)),
                *(tiling.group, block_size, cache.stride(1), dim, dim_tile),
                *(tiling.short_height, keys),
                num_warps=4,
                num_stages=2,
            )
    return out
