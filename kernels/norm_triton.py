"""The Triton twin of `norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column = tl.arange(0, TILE)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    start_next(OVERLAP)
    gain = tl.load(weight + column, inside, 0.0)
    await_previous(OVERLAP)
    value = tl.load(x + at, inside, 0.0)
    if residual is not None:
        added = value.to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
        value = added.to(value.dtype)
        tl.store(total + at, value, inside)
    wide = value.to(tl.float32)
    if bias is not None:
        wide = tl.where(inside, wide - tl.sum(wide) / HIDDEN, 0.0)
    scaled = wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps)
    scaled *= gain.to(tl.float32)
    if bias is not None:
        scaled += tl.load(bias + column, inside, 0.0).to(tl.float32)
    tl.store(normed + at, scaled, inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    tokens, hidden = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    tile = triton.next_power_of_2(hidden)
    warps = min(max(tile // 512, 1), 16)
    _add_norm[(tokens,)](
        x, residual, weight, bias, normed, total, eps, hidden, tile, num_warps=warps, **overlap(x)
    )
    return normed, total
