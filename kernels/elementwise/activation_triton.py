"""The Triton twin of `activation`."""

import math

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next

_TILE = 2048
_ROOT_8_BY_PI = tl.constexpr(math.sqrt(8 / math.pi))


@triton.jit
def gate_halves(total: tl.tensor) -> tl.tensor:
    """`activate`, with its defaults, on a tile in registers."""
    gate, up = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    INNER: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (INNER + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    inside = column < INNER
    start_next(OVERLAP)
    await_previous(OVERLAP)
    gate = tl.load(x + token * (2 if GATED else 1) * INNER + column, inside).to(tl.float32)
    up = tl.load(x + token * 2 * INNER + INNER + column, inside).to(tl.float32) if GATED else 1.0
    tl.store(out + token * INNER + column, apply_function(gate, FUNCTION) * up, inside)


@triton.jit
def apply_function(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        y = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        y = x * (0.5 + 0.5 * tl.erf(x * 0.5**0.5))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        y = x * tl.sigmoid((x + 0.044715 * x * x * x) * _ROOT_8_BY_PI)
    elif FUNCTION == "relu2":
        y = tl.maximum(x, 0.0) * x
    else:
        tl.static_assert(FUNCTION == "relu")
        y = tl.maximum(x, 0.0)
    return y


def activate(x: Tensor, function: str = "silu", gated: bool = True) -> Tensor:
    tokens, inner = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty(tokens, inner)
    programs = tokens * triton.cdiv(inner, _TILE)
    _activate[(programs,)](x, out, inner, function, gated, _TILE, **overlap(x))
    return out
