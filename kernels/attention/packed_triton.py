"""The Triton twin of `packed`.

A program takes consecutive tokens, whichever sequences they belong to, and masks the keys of the
others. So the grid depends only on the number of tokens, and a CUDA graph needs no list of work.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention.packed import Bounds

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["tokens"])
def _attend_packed(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    REACH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = tl.minimum(row, tokens - 1)  # rows past the end repeat the last, and are not stored
    first, end = tl.load(starts + token), tl.load(ends + token)
    if WINDOW > 0:
        first, end = tl.maximum(first, token - WINDOW), tl.minimum(end, token + WINDOW + 1)
    is_value = tl.arange(0, DIM_TILE)[None, :] < DIM
    column = head * DIM + tl.arange(0, DIM_TILE)[None, :]
    query = tl.load(queries + token.to(tl.int64)[:, None] * query_stride + column, is_value, 0.0)

    # Finite, because a row may see none of the first keys.
    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    weighted = tl.zeros([TILE, DIM_TILE], tl.float32)
    stop = tl.max(end)
    for begin in range(tl.min(first), stop, TILE):
        at = begin + tl.arange(0, TILE)
        is_read = (at < stop)[:, None] & is_value
        key = tl.load(keys + at.to(tl.int64)[:, None] * key_stride + column, is_read, 0.0)
        score = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * _LOG2_E)
        if bias is not None:
            distance = tl.minimum(tl.maximum(at[None, :] - token[:, None], -REACH), REACH)
            score += tl.load(bias + head * (2 * REACH + 1) + REACH + distance) * _LOG2_E
        is_seen = (at[None, :] >= first[:, None]) & (at[None, :] < end[:, None])
        score = tl.where(is_seen, score, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, fade = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)
        value = tl.load(values + at.to(tl.int64)[:, None] * value_stride + column, is_read, 0.0)
        weighted *= fade[:, None]
        weighted = tl.dot(weight.to(value.dtype), value, weighted, input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weight, 1)
    target = out + token.to(tl.int64)[:, None] * (HEADS * DIM) + column
    tl.store(target, weighted / total[:, None], (row < tokens)[:, None] & is_value)


def packed_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: Bounds,
    scale: float,
    window: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    tokens, heads, dim = queries.shape
    out = queries.new_empty(queries.shape)
    dim_tile = max(triton.next_power_of_2(dim), 16)
    tile = 64 if queries.element_size() == 2 and dim_tile <= 128 else 32
    _attend_packed[(triton.cdiv(tokens, tile), heads)](
        *(queries, keys, values, queries.stride(0), keys.stride(0), values.stride(0)),
        *(*bounds, bias, out, tokens, float(scale), heads, dim, dim_tile, window),
        *(0 if bias is None else bias.shape[1] // 2, tile),
        num_stages=2,
    )
    return out
