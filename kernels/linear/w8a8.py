"""W8A8: products of 8-bit weights with activations that are quantised to the same type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.linear.quantized import Matrix

GROUP = 128  # inputs that share a scale in a block-scaled matrix
RUN = 64  # outputs that must share it too, for Hopper's kernels
LARGEST_CODE = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
SMALLEST_SCALE = 2.0**-100  # for a row of zeros
_ALIGNMENT = 16  # of both dimensions, for Hopper's tensor descriptors


@dataclass(frozen=True)
class W8A8:
    """A matrix, or a layer's experts with one more leading dimension in both tensors."""

    codes: Tensor  # [outputs, inputs] float8_e4m3fn or int8
    scales: Tensor  # [1 or inputs / GROUP, outputs] float32

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def is_block_scaled(self) -> bool:
        return self.scales.shape[-2] > 1

    def __getitem__(self, expert: int) -> "W8A8":
        return W8A8(self.codes[expert], self.scales[expert])


class QuantizedInput(NamedTuple):
    """Activations for a W8A8 product: `x[token] = codes[token] * scales[token]`."""

    codes: Tensor  # [tokens, inputs]
    scales: Tensor  # [tokens] float32
    dtype: torch.dtype  # of the activations before, and of the product


Input = Tensor | QuantizedInput


def as_w8a8(matrix: Matrix) -> W8A8 | None:
    """`matrix` as W8A8, or None if it wants 16-bit activations or has a form that W8A8 lacks."""
    if isinstance(matrix, Tensor) or not matrix.quantize_input:
        return None
    codes, groups = matrix.codes, matrix.groups
    if codes.dtype not in LARGEST_CODE or matrix.zeros.any():
        return None
    if any(size % _ALIGNMENT for size in codes.shape):
        return None
    size = len(groups) if (groups == groups[0]).all() else GROUP
    if len(groups) % size or (groups.view(-1, size) != groups[::size, None]).any():
        return None
    return W8A8(codes.contiguous(), matrix.scales[:, groups[::size]].T.contiguous())


def experts_as_w8a8(matrices: Sequence[Matrix]) -> W8A8 | None:
    """One matrix of each of a layer's experts as W8A8, or None unless all have one such form."""
    held = [w8a8 for matrix in matrices if (w8a8 := as_w8a8(matrix))]
    if len(held) < len(matrices) or len({each.scales.shape for each in held}) > 1:
        return None
    codes, scales = zip(*((each.codes, each.scales) for each in held), strict=True)
    return W8A8(torch.stack(codes), torch.stack(scales))


def for_hopper(weight: W8A8 | None) -> W8A8 | None:
    """`weight`, or None if the GPU's kernels cannot scale its blocks."""
    if weight is None or not weight.is_block_scaled:
        return weight
    # A tile takes a run from each half of the matrix.
    if weight.codes.dtype == torch.int8 or weight.shape[-2] % (2 * RUN):
        return None
    runs = weight.scales.view(-1, RUN)
    return None if (runs != runs[:, :1]).any() or (runs < 0).any() else weight


def quantize_input(x: Input, kind: torch.dtype) -> QuantizedInput:
    """Rounds `[tokens, inputs]` to `kind`, with a scale for each token.

    An FP8 scale is a power of two, which changes no mantissa. So a rank that holds only some of a
    token's inputs rounds them as a single rank does, unless they underflow.
    """
    if isinstance(x, QuantizedInput):
        return x
    wide = x.float()
    scales = (wide.abs().amax(dim=1) / LARGEST_CODE[kind]).clamp_(min=SMALLEST_SCALE)
    if kind == torch.int8:
        return QuantizedInput((wide / scales[:, None]).round_().to(kind), scales, x.dtype)
    scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    return QuantizedInput((wide / scales[:, None]).to(kind), scales, x.dtype)


def multiply(x: Input, weight: W8A8, bias: Tensor | None) -> Tensor:
    """The product of the dequantised operands, in float32, rounded to the activations' type."""
    codes, scales, dtype = quantize_input(x, weight.codes.dtype)
    size = weight.shape[1] // len(weight.scales)
    matrix = weight.codes.float() * weight.scales.T.repeat_interleave(size, dim=1)
    out = codes.float() @ matrix.T * scales[:, None]
    return (out if bias is None else out + bias).to(dtype)
