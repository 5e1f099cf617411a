"""The Triton twin of `activation`."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next

_TILE = 2048


@triton.jit
def gate_halves(total: tl.tensor) -> tl.tensor:
    """`silu_gate` on a tile in registers."""
    gate, up = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _silu_gate(
    x: tl.tensor, out: tl.tensor, INNER: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    tiles: tl.constexpr = (INNER + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = column < INNER
    start_next(OVERLAP)
    await_previous(OVERLAP)
    gate = tl.load(x + token * 2 * INNER + column, inside).to(tl.float32)
    up = tl.load(x + token * 2 * INNER + INNER + column, inside).to(tl.float32)
    tl.store(out + token * INNER + column, gate * tl.sigmoid(gate) * up, inside)


def silu_gate(x: Tensor) -> Tensor:
    tokens, inner = len(x), x.shape[1] // 2
    out = x.new_empty(tokens, inner)
    _silu_gate[(tokens * triton.cdiv(inner, _TILE),)](x, out, inner, _TILE, **overlap(x))
    return out
