"""The Triton twin of `snapshot`."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.recurrent.spans_triton import read_span

# Few snapshots are due in a step, so an entry gets few programs, which each copy much.
_PARTS, _TILE = tl.constexpr(4), tl.constexpr(8192)


@triton.jit
def _save_snapshots(
    states: tl.tensor,
    layer_stride: tl.tensor,
    block_stride: tl.tensor,
    spans: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    span = read_span(spans, tl.program_id(0))
    if span.snapshot_block == 0:
        return
    states += tl.program_id(1).to(tl.int64) * layer_stride
    for tile in range(tl.program_id(2), tl.cdiv(SIZE, _TILE), _PARTS):
        at = tile * _TILE + tl.arange(0, _TILE)
        values = tl.load(states + span.block * block_stride + at, at < SIZE)
        tl.store(states + span.snapshot_block * block_stride + at, values, at < SIZE)


def save_snapshots(states: Tensor, spans: Tensor) -> None:
    layers, _, heads, width = states.shape
    _save_snapshots[(len(spans), layers, _PARTS.value)](
        states, *states.stride()[:2], spans, heads * width, num_warps=8
    )
