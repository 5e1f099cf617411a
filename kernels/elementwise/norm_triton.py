"""The Triton twin of `norm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.linear.w8a8 import QuantizedInput
from baton.kernels.linear.w8a8_triton import empty_input, to_codes
from baton.kernels.overlap_triton import await_previous, overlap, start_next


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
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
    if scales is not None:
        scaled, scale = to_codes(scaled.to(value.dtype).to(tl.float32), normed.dtype.element_ty)
        tl.store(scales + tl.program_id(0) + tl.arange(0, 1), scale)
    tl.store(normed + at, scaled, inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    normed = torch.empty_like(x)
    return normed, _launch(x, residual, weight, bias, eps, normed, None)


def add_norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: torch.dtype,
) -> tuple[QuantizedInput, Tensor]:
    normed = empty_input(x, kind)
    return normed, _launch(x, residual, weight, bias, eps, normed.codes, normed.scales)


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    normed: Tensor,
    scales: Tensor | None,
) -> Tensor:
    """Fills `normed`, and returns the sum."""
    tokens, hidden = x.shape
    total = x if residual is None else torch.empty_like(x)
    tile = triton.next_power_of_2(hidden)
    _add_norm[(tokens,)](
        *(x, residual, weight, bias, normed, scales, total, eps, hidden, tile),
        num_warps=min(max(tile // 512, 1), 16),
        **overlap(x),
    )
    return total
