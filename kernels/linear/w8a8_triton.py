"""The Triton twin of `w8a8`: quantises activations, and holds what the W8A8 products share."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.linear import w8a8
from baton.kernels.linear.w8a8 import W8A8, Input, QuantizedInput
from baton.kernels.overlap_triton import await_previous, overlap, start_next

GROUP = tl.constexpr(w8a8.GROUP)
_SMALLEST_SCALE = tl.constexpr(w8a8.SMALLEST_SCALE)
_SMALLEST_UNIT = tl.constexpr(2.0**-64)  # a block of zeros may have the scale 0
_FP8_MAX = tl.constexpr(w8a8.LARGEST_CODE[torch.float8_e4m3fn])
_INT8_MAX = tl.constexpr(w8a8.LARGEST_CODE[torch.int8])
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_VALUES_A_PROGRAM = 4096  # short rows are taken several at a time


class Operands(NamedTuple):
    """Both sides of a product, as a kernel takes them. Only W8A8 has scales."""

    x: Tensor
    weight: Tensor
    dtype: torch.dtype  # of the result
    x_scales: Tensor | None = None
    weight_scales: Tensor | None = None
    is_block_scaled: bool = False

    @classmethod
    def of(cls, x: Input, weight: Tensor | W8A8) -> "Operands":
        """Quantises `x` if `weight` needs that."""
        if isinstance(weight, Tensor):
            assert isinstance(x, Tensor)
            return cls(x, weight, x.dtype)
        codes, scales, dtype = quantize_input(x, weight.codes.dtype)
        return cls(codes, weight.codes, dtype, scales, weight.scales, weight.is_block_scaled)

    def empty_result(self, gated: bool) -> Tensor:
        outputs = len(self.weight) // 2 if gated else len(self.weight)
        return self.x.new_empty(len(self.x), outputs, dtype=self.dtype)


@triton.jit
def to_codes(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes of float32 rows, and each row's scale, which keeps a dimension of one."""
    peak = tl.max(tl.abs(x), -1, keep_dims=True)
    if KIND.is_int8():
        scale = tl.maximum(peak / _INT8_MAX, _SMALLEST_SCALE)
        codes = tl.floor(x / scale + 0.5)
    else:
        bits = tl.maximum(tl.div_rn(peak, _FP8_MAX), _SMALLEST_SCALE).to(tl.int32, bitcast=True)
        scale = (bits + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
        codes = x * (1 / scale)
        if _INTERPRETED:  # its cast loses a carry, so this rounds to three bits beforehand
            bits = codes.to(tl.int32, bitcast=True)
            codes = (bits + 0x7FFFF + (bits >> 20 & 1) & ~0xFFFFF).to(tl.float32, bitcast=True)
    return codes.to(KIND), scale


@triton.jit
def empty_total(ROWS: tl.constexpr, COLUMNS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """The accumulator for a product of `KIND`. Integers add up exactly until they are scaled."""
    return tl.zeros([ROWS, COLUMNS], tl.int32 if KIND.is_int8() else tl.float32)


@triton.jit
def block_scales(scales: tl.tensor, apart: tl.tensor) -> tl.tuple:
    """The scales of a tile's two halves, each of which lies within one block."""
    return tl.load(scales), tl.load(scales + apart)


@triton.jit
def in_units(total: tl.tensor, old: tl.tuple, new: tl.tuple) -> tl.tuple:
    """Converts the two halves of a tile's sums from one pair of `block_scales` to another.

    A sum that takes on each block's scale in turn needs no second accumulator for that block's
    product, which leaves the registers for a tile twice as large.
    """
    is_first = tl.arange(0, total.shape[1])[None, :] < total.shape[1] // 2
    first, second = tl.maximum(new[0], _SMALLEST_UNIT), tl.maximum(new[1], _SMALLEST_UNIT)
    return total * tl.where(is_first, old[0] / first, old[1] / second), (first, second)


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, TILE)[None, :]
    at, inside = token * INPUTS + column, (token < tokens) & (column < INPUTS)
    start_next(OVERLAP)
    await_previous(OVERLAP)
    values, scale = to_codes(tl.load(x + at, inside, 0.0).to(tl.float32), codes.dtype.element_ty)
    tl.store(codes + at, values, inside)
    tl.store(scales + token, scale, token < tokens)


def empty_input(x: Tensor, kind: torch.dtype) -> QuantizedInput:
    """An uninitialised `QuantizedInput` of the shape of `x`."""
    scales = x.new_empty(len(x), dtype=torch.float32)
    return QuantizedInput(x.new_empty(x.shape, dtype=kind), scales, x.dtype)


def quantize_input(x: Input, kind: torch.dtype) -> QuantizedInput:
    if isinstance(x, QuantizedInput):
        return x
    (tokens, inputs), out = x.shape, empty_input(x, kind)
    tile = triton.next_power_of_2(inputs)
    rows = max(_VALUES_A_PROGRAM // tile, 1)
    _quantize[(triton.cdiv(tokens, rows),)](
        *(x.contiguous(), out.codes, out.scales, tokens, inputs, rows, tile),
        num_warps=min(rows * tile // 512, 16),
        **overlap(x),
    )
    return out
