"""The Triton twin of `section_norm`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next


@triton.jit
def _section_norm(
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    FIRST: tl.constexpr,
    OTHERS: tl.constexpr,
    ROW: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    end = FIRST + tl.program_id(1) * OTHERS
    width = tl.where(tl.program_id(1) == 0, FIRST, OTHERS)
    column = end - width + tl.arange(0, TILE)
    at, inside = tl.program_id(0).to(tl.int64) * ROW + column, column < end
    factor = tl.load(gain + column, inside, 0.0).to(tl.float32)
    await_previous(OVERLAP)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, value * tl.rsqrt(tl.sum(value * value) / width + eps) * factor, inside)


def section_norm(x: Tensor, widths: Sequence[int], gain: Tensor, eps: float) -> Tensor:
    out, tile = torch.empty_like(x), triton.next_power_of_2(max(widths))
    _section_norm[(len(x), len(widths))](
        *(x, gain, eps, out, widths[0], widths[-1], x.shape[1], tile),
        num_warps=min(max(tile // 512, 1), 16),
        **overlap(x),
    )
    return out
