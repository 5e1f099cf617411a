"""A quantised matrix, in the one form that every checkpoint's layout is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from baton.kernels.linear.tables import TABLES


@dataclass(frozen=True)
class Quantized:
    """`weight[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g] + offsets[o, g]`

    `g` is `groups[i]`. With a `table`, a code stands for its entry, and there are only scales.
    """

    codes: Tensor  # [outputs, inputs]: uint8 that holds four bits, int8, or float8_e4m3fn
    scales: Tensor  # [outputs, groups] float32
    zeros: Tensor  # [outputs, groups] float32: values that a code can have, and 0 with float8
    groups: Tensor  # [inputs] int64, in any order
    dtype: torch.dtype  # of what it multiplies
    quantize_input: bool = False  # whether that may be rounded to the type of the codes
    offsets: Tensor | None = None  # [outputs, groups] float32
    narrow_bits: int = 0  # 5 or 6 if the int8 codes are unsigned numbers of so many bits
    table: str = ""  # a key of `TABLES`
    # [outputs, 1] float32. If it is set, each scale is a float8_e4m3fn times its row's unit.
    units: Tensor | None = None

    def __mul__(self, factor: float) -> "Quantized":
        offsets = None if self.offsets is None else self.offsets * factor
        units = None if self.units is None else self.units * factor
        return replace(self, scales=self.scales * factor, offsets=offsets, units=units)

    def values(self) -> Tensor:
        """What the codes stand for, before zero points and scales, in a new float32 tensor."""
        if self.table:
            return self.scales.new_tensor(TABLES[self.table])[self.codes.int()]
        return self.codes.float()

    def part(self, rows: Tensor | slice, columns: slice) -> "Quantized":
        codes = self.codes.view(torch.uint8)[rows, columns].view(self.codes.dtype)
        scales, zeros, groups = self.scales[rows], self.zeros[rows], self.groups[columns]
        offsets, units = (
            each if each is None else each[rows] for each in (self.offsets, self.units)
        )
        return replace(
            self,
            codes=codes,
            scales=scales,
            zeros=zeros,
            groups=groups,
            offsets=offsets,
            units=units,
        )


Matrix = Tensor | Quantized


def dense(matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    weight = matrix.values().sub_(matrix.zeros[:, matrix.groups])
    weight.mul_(matrix.scales[:, matrix.groups])
    if matrix.offsets is not None:
        weight.add_(matrix.offsets[:, matrix.groups])
    return weight.to(matrix.dtype).contiguous()


def are_alike(first: Matrix, second: Matrix) -> bool:
    """True if the two matrices are quantised in the same way, so that their rows can be stacked."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    return _form(first) == _form(second) and torch.equal(first.groups, second.groups)


def _form(matrix: Quantized) -> tuple[object, ...]:
    codes = type(matrix), matrix.codes.dtype, matrix.narrow_bits, matrix.table
    factors = matrix.scales.shape[1], matrix.offsets is None, matrix.units is None
    return *codes, *factors, matrix.quantize_input


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenates the rows of matrices that are quantised in the same way."""
    quantized = [each for each in matrices if isinstance(each, Quantized)]
    if not quantized:
        return torch.cat([dense(each) for each in matrices])
    by_row: dict[str, Any] = {
        name: torch.cat([getattr(each, name) for each in quantized])
        for name in ("codes", "scales", "zeros", "offsets", "units")
        if getattr(quantized[0], name) is not None
    }
    return replace(quantized[0], **by_row)
