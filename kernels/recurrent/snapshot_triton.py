"""The Triton twin of `snapshot`."""

import triton
import triton.language as tl
from torch import Tensor

# Few snapshots are due in a step, so an entry gets few programs, which each copy much.
_PARTS, _TILE = tl.constexpr(4), tl.constexpr(8192)


@triton.jit(do_not_specialize=["sources", "targets"])
def _copy_states(
    states: tl.tensor,
    layer_stride: tl.tensor,
    block_stride: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    target = tl.load(targets + tl.program_id(0)).to(tl.int64)
    if target == 0:
        return
    source = tl.load(sources + tl.program_id(0)).to(tl.int64)
    states += tl.program_id(1).to(tl.int64) * layer_stride
    for tile in range(tl.program_id(2), tl.cdiv(SIZE, _TILE), _PARTS):
        at = tile * _TILE + tl.arange(0, _TILE)
        values = tl.load(states + source * block_stride + at, at < SIZE)
        tl.store(states + target * block_stride + at, values, at < SIZE)


def copy_states(states: Tensor, sources: Tensor, targets: Tensor) -> None:
    layers, _, heads, width = states.shape
    _copy_states[(len(sources), layers, _PARTS.value)](
        states, *states.stride()[:2], sources, targets, heads * width, num_warps=8
    )
