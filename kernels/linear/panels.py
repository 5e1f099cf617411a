"""How a matrix lies in a CPU's memory: in panels of 64 outputs, input after input.

So a vector holds one input's weights for 16 outputs, a product reads a panel from start to end,
and no sum runs across lanes. Numbers are kept in the narrowest type that holds them exactly.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.quantized import Matrix, Quantized

PANEL = 64  # outputs
STEP = 8  # inputs whose 4-bit codes share a word. A panel has whole steps.
_LEAST_SLAB = 16
_WEIGHTS_AT_ONCE = 2**21  # while packing, which bounds the memory that it needs


@dataclass(frozen=True)
class Panels:
    """`weight = value of the code * scale + offset`, where a slab of columns shares the two."""

    # [panels, columns, PANEL] of floats or int8, or [panels, columns / STEP, PANEL] of int32
    codes: Tensor
    factors: Tensor | None  # [panels, slabs, 1 or 2, PANEL]: the scales, then any offsets
    table: Tensor | None  # [16] float32: the values of 4-bit codes
    order: Tensor | None  # each column's input, or `inputs` for padding; None if that is its own
    shape: tuple[int, ...]  # outputs, inputs
    dtype: torch.dtype  # of what it multiplies
    is_uniform: bool = False  # True if the table counts up in ones

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of some outputs, `[len(ids), inputs]`."""
        panel, lane = ids // PANEL, ids % PANEL
        weights = self.codes[panel, :, lane]
        if self.table is not None:
            weights = self.table[weights[..., None] >> torch.arange(0, 32, 4) & 15].flatten(1)
        if self.factors is not None:
            scales, *offsets = self.factors[panel, :, :, lane].float().split(1, dim=2)
            slabs = weights.float().unflatten(1, (scales.shape[1], -1))
            weights = sum(offsets, slabs * scales).flatten(1)
        if self.order is not None:
            placed = weights.new_empty(len(ids), self.shape[1] + 1)
            weights = placed.index_copy_(1, self.order, weights)[:, :-1].contiguous()
        return weights.to(self.dtype)


Table = Tensor | Panels  # a matrix whose rows can be looked up


@dataclass(frozen=True)
class ExpertPanels:
    """One matrix of each of a layer's experts."""

    each: tuple[Panels, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.each), *self.each[0].shape

    def __getitem__(self, expert: int) -> Panels:
        return self.each[expert]


def are_equal(first: Table, second: Table) -> bool:
    parts = (
        (each.codes, each.factors, each.table, each.order) if isinstance(each, Panels) else (each,)
        for each in (first, second)
    )
    return all(
        a is b if a is None or b is None else a.dtype == b.dtype and a.equal(b)
        for a, b in zip(*parts, strict=True)
    )


def to_panels(matrix: Matrix) -> Panels:
    if isinstance(matrix, Tensor):
        outputs, inputs = matrix.shape
        order, _ = _arrange(torch.zeros(inputs, dtype=torch.long))
        codes = _in_panels(matrix, order, _narrowest(matrix))
        return Panels(codes, None, None, order, (outputs, inputs), matrix.dtype)

    (outputs, inputs), (order, slab) = matrix.codes.shape, _arrange(matrix.groups)
    groups = matrix.groups[::slab] if order is None else matrix.groups[order[::slab]]
    table, zeros = _table(matrix), matrix.zeros
    if table is not None and (zeros == zeros[0, 0]).all():
        table, zeros = table - zeros[0, 0], zeros[:1, :1] * 0
    offsets = -zeros * matrix.scales
    offsets = offsets if matrix.offsets is None else offsets + matrix.offsets
    planes = [matrix.scales, offsets] if offsets.any() else [matrix.scales]
    factors = torch.stack([plane[:, groups] for plane in planes], dim=2).flatten(1)
    factors = _in_panels(factors, None, _narrowest(factors)).unflatten(1, (-1, len(planes)))
    codes = _in_panels(
        matrix.codes, order, torch.int32 if table is not None else matrix.codes.dtype
    )
    is_uniform = table is not None and table.equal(table[0] + torch.arange(16))
    return Panels(codes, factors, table, order, (outputs, inputs), matrix.dtype, is_uniform)


def _table(matrix: Quantized) -> Tensor | None:
    if matrix.codes.dtype != torch.uint8:
        return None
    return replace(matrix, codes=torch.arange(16, dtype=torch.uint8)[None]).values()[0]


def _arrange(groups: Tensor) -> tuple[Tensor | None, int]:
    """`Panels.order` and the size of a slab: inputs are sorted by group, and groups are padded."""
    inputs, counts = len(groups), torch.bincount(groups)
    padded = counts + -counts % (_LEAST_SLAB if counts.count_nonzero() > 1 else STEP)
    by_group, padding = groups.argsort(stable=True), padded - counts
    order = torch.full((int(padded.sum()),), inputs)
    order[torch.arange(inputs) + (padding.cumsum(0) - padding)[groups[by_group]]] = by_group
    slab = math.gcd(*padded.tolist())
    return None if order.equal(torch.arange(inputs)) else order, slab


def _narrowest(matrix: Tensor) -> torch.dtype:
    for dtype in (torch.bfloat16, torch.float16) if matrix.itemsize > 2 else ():
        if all(rows.to(dtype).to(rows.dtype).equal(rows) for rows in _in_parts(matrix)):
            return dtype
    return matrix.dtype


def _in_parts(matrix: Tensor) -> Sequence[Tensor]:
    return torch.split(matrix, max(_WEIGHTS_AT_ONCE // matrix.shape[1] // PANEL, 1) * PANEL)


def _in_panels(matrix: Tensor, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`[panels, columns, PANEL]` in `dtype`, padded with zeros. In int32, eight columns are one."""
    columns = matrix.shape[1] if order is None else len(order)
    columns //= STEP if dtype == torch.int32 else 1
    panels, first = torch.empty(-(-len(matrix) // PANEL), columns, PANEL, dtype=dtype), 0
    for rows in _in_parts(matrix):
        if order is not None or len(rows) % PANEL:
            rows = F.pad(rows, (0, int(order is not None), 0, -len(rows) % PANEL))
            rows = rows if order is None else rows[:, order]
        if dtype == torch.int32:
            rows = (rows[:, ::2] | rows[:, 1::2] << 4).contiguous().view(dtype)
        count = len(rows) // PANEL
        panels[first : first + count] = torch.unflatten(rows, 0, (count, PANEL)).mT
        first += count
    return panels
