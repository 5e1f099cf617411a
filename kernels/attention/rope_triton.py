"""The Triton twin of `rope`."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.attention import rope
from baton.kernels.overlap_triton import await_previous, overlap, start_next

_HEADS_A_PROGRAM = 16
_MOST_PAIRS = 2048  # of one program: more would spill
FP8_MAX = tl.constexpr(rope.FP8_MAX)


@triton.jit(do_not_specialize=["positions", "slots"])
def _rope_and_store(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    plane_stride: tl.tensor,
    gains: tl.tensor,
    EPS: tl.constexpr,
    mean_squares: tl.tensor,
    NORMS_VALUES: tl.constexpr,
    STRENGTH: tl.constexpr,
    PERIOD: tl.constexpr,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE))[:, None]
    column = tl.arange(0, HALF_TILE)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (column < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + token * qkv_stride + head * 2 * HALF + column
    start_next(OVERLAP)
    slot = tl.load(slots + token).to(tl.int64)
    position = tl.load(positions + token)
    if rotations is not None:
        rotation = rotations + position.to(tl.int64) * 2 * HALF + column
        cos = tl.where(is_value, 1.0, tl.load(rotation, column < HALF))
        sin = tl.where(is_value, 0.0, tl.load(rotation + HALF, column < HALF))

    await_previous(OVERLAP)
    low = tl.load(source, inside).to(tl.float32)
    high = tl.load(source + HALF, inside).to(tl.float32)
    if gains is not None:
        plane = tl.where(is_query, 0, tl.where(is_value, 2, 1))
        is_normed = plane < 2 + NORMS_VALUES
        if mean_squares is None:
            squares = tl.sum(tl.where(inside, low * low + high * high, 0.0), 1)[:, None]
            shrink = tl.rsqrt(squares / (2 * HALF) + EPS)
            gain = gains + plane * 2 * HALF + column
        else:
            shrink = tl.rsqrt(tl.load(mean_squares + token * 2 + plane, is_normed, 1.0) + EPS)
            gain = gains + head * 2 * HALF + column
        low *= tl.where(is_normed, shrink * tl.load(gain, inside & is_normed, 0.0), 1.0)
        high *= tl.where(is_normed, shrink * tl.load(gain + HALF, inside & is_normed, 0.0), 1.0)
    if rotations is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    if PERIOD > 0:
        growth = STRENGTH * tl.log(((position + OFFSET) // PERIOD + 1).to(tl.float32))
        factor = tl.where(is_query, 1 + growth, 1.0)
        low, high = low * factor, high * factor

    tl.store(source, low, inside & is_query)
    tl.store(source + HALF, high, inside & is_query)
    kv_head = head - HEADS - tl.where(is_value, KV_HEADS, 0)
    vector = (
        slot // BLOCK_SIZE * BLOCK_STRIDE + (kv_head * BLOCK_SIZE + slot % BLOCK_SIZE) * 2 * HALF
    )
    target = cache + is_value.to(tl.int64) * plane_stride + vector + column
    if cache.dtype.element_ty == tl.float8e4nv:
        low, high = tl.clamp(low, -FP8_MAX, FP8_MAX), tl.clamp(high, -FP8_MAX, FP8_MAX)
    tl.store(target, low, inside & ~is_query)
    tl.store(target + HALF, high, inside & ~is_query)


def rope_and_store(
    qkv: Tensor,
    rotations: Tensor | None,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    norm: rope.HeadNorm | None = None,
    temperature: rope.Temperature | None = None,
) -> Tensor:
    _, _, kv_heads, block_size, head_dim = cache.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    query_heads, half = heads.shape[1] - 2 * kv_heads, head_dim // 2
    half_tile = triton.next_power_of_2(half)
    head_tile = min(_HEADS_A_PROGRAM, _MOST_PAIRS // half_tile)
    gains, eps, mean_squares = norm or (None, 0, None)
    norms_values = gains is not None and mean_squares is None and len(gains) == 3
    _rope_and_store[(len(qkv), triton.cdiv(heads.shape[1], head_tile))](
        *(qkv, qkv.stride(0), rotations, positions, slots, cache, cache.stride(0)),
        *(gains, eps, mean_squares, int(norms_values), *(temperature or (0, 0, 0))),
        *(query_heads, kv_heads, block_size, cache.stride(1), half, half_tile, head_tile),
        **overlap(qkv),
    )
    return heads[:, :query_heads]
