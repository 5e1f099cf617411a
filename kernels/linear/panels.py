"""How a matrix lies in a CPU's memory: in panels of 64 outputs, input after input.

So a vector holds one input's weights for 16 outputs, a product reads a panel from start to end,
and no sum runs across lanes. Numbers are kept in the narrowest type that holds them exactly.
"""

import functools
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
_SUPER_BLOCK = 256  # columns whose scales are small multiples of one float16, in GGUF's K-quants
_WEIGHTS_AT_ONCE = 2**21  # while packing, which bounds the memory that it needs

# What a kernel is compiled for: the types of codes, high bits and factors, whether the table counts
# up in ones, how many planes of factors there are, and how many slabs share units.
Form = tuple[torch.dtype, torch.dtype | None, torch.dtype | None, bool, int, int]
Extent = tuple[int, int, int]  # panels, columns, slabs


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
    # The tensors tell these two as well, but too slowly for every product to ask.
    form: Form
    extent: Extent
    # [panels, columns / STEP, PANEL] of int8 or int16: the fifth bit of codes, or also the sixth
    high: Tensor | None = None
    # [panels, super-blocks, 1 or 2, PANEL] float32: what `factors` count in, if they are bytes
    units: Tensor | None = None

    def addresses(self) -> tuple[int, int, int, int, int]:
        """Of the codes, high bits, table, factors and units. Sleep and new weights move them."""
        high, table, factors, units = self.high, self.table, self.factors, self.units
        return (
            self.codes.data_ptr(),
            0 if high is None else high.data_ptr(),
            0 if table is None else table.data_ptr(),
            0 if factors is None else factors.data_ptr(),
            0 if units is None else units.data_ptr(),
        )

    def rows(self, ids: Tensor) -> Tensor:
        """The weights of some outputs, `[len(ids), inputs]`."""
        panel, lane = ids // PANEL, ids % PANEL
        weights = self.codes[panel, :, lane]
        if weights.dtype == torch.int32:
            weights = _unpacked(weights)
        if self.high is not None:
            weights |= _unpacked(self.high[panel, :, lane]) << 4
        if self.table is not None:
            weights = self.table[weights]
        if self.factors is not None:
            factors = self.factors[panel, :, :, lane].float()
            if self.units is not None:
                units = self.units[panel, :, :, lane]
                factors *= units.repeat_interleave(factors.shape[1] // units.shape[1], dim=1)
            scales, *offsets = torch.split(factors, 1, dim=2)
            slabs = torch.unflatten(weights.float(), 1, (scales.shape[1], -1))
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
    ours, theirs = (vars(t).values() if isinstance(t, Panels) else [t] for t in (first, second))
    return all(
        a.dtype == b.dtype and a.equal(b)
        if isinstance(a, Tensor) and isinstance(b, Tensor)
        else a == b
        for a, b in zip(ours, theirs, strict=True)
    )


def to_panels(matrix: Matrix) -> Panels:
    if isinstance(matrix, Tensor):
        outputs, inputs = matrix.shape
        order, _ = _arrange(torch.zeros(inputs, dtype=torch.long))
        codes = _in_panels(matrix, order, _narrowest(matrix))
        form: Form = codes.dtype, None, None, False, 0, 0
        extent = len(codes), codes.shape[1], 1
        return Panels(codes, None, None, order, (outputs, inputs), matrix.dtype, form, extent)

    (outputs, inputs), (order, slab) = matrix.codes.shape, _arrange(matrix.groups)
    groups = matrix.groups[::slab] if order is None else matrix.groups[order[::slab]]
    table, zeros = _table(matrix), matrix.zeros
    if table is not None and (zeros == zeros[0, 0]).all():
        table, zeros = table - zeros[0, 0], zeros[:1, :1] * 0
    offsets = -zeros * matrix.scales
    offsets = offsets if matrix.offsets is None else offsets + matrix.offsets
    planes = [matrix.scales, offsets] if offsets.any() else [matrix.scales]
    factors, units = torch.stack([plane[:, groups] for plane in planes], dim=2), None
    dtype = _narrowest(factors.flatten(1))
    if matrix.units is not None:
        factors, dtype = factors / matrix.units[..., None], torch.float8_e4m3fn
        units = _in_panels(matrix.units, None, torch.float32)[:, None]
    elif dtype == torch.float32 and (nested := _nested(factors, _SUPER_BLOCK // slab)):
        factors, dtype = nested[0], torch.int8
        units = _in_panels(nested[1].flatten(1), None, torch.float32)
        units = torch.unflatten(units, 1, (-1, len(planes)))
    factors = torch.unflatten(_in_panels(factors.flatten(1), None, dtype), 1, (-1, len(planes)))

    codes, high = matrix.codes, None
    if matrix.narrow_bits:
        codes, words = (
            codes.view(torch.uint8),
            torch.int8 if matrix.narrow_bits == 5 else torch.int16,
        )
        codes, high = codes & 15, _in_panels(codes >> 4, order, words)
    codes = _in_panels(codes, order, torch.int32 if codes.dtype == torch.uint8 else codes.dtype)
    is_uniform = table is not None and table.equal(table[0] + torch.arange(16))
    run = 0 if units is None else len(groups) // units.shape[1]
    form = codes.dtype, None if high is None else high.dtype, dtype, is_uniform, len(planes), run
    shape, extent = (outputs, inputs), (len(codes), len(groups) * slab, len(groups))
    return Panels(codes, factors, table, order, shape, matrix.dtype, form, extent, high, units)


def _nested(factors: Tensor, run: int) -> tuple[Tensor, Tensor] | None:
    """`factors` as int8 multiples of a unit that `run` slabs share, if they are such."""
    if run < 8 or factors.shape[1] % run:
        return None
    counts, units = [], []
    for rows in _in_parts(factors):
        blocks = torch.unflatten(rows, 1, (-1, run))
        whole = (blocks * 2**24).long()  # as every float16 is
        unit = functools.reduce(torch.gcd, whole.unbind(2)).clamp_(min=1)[:, :, None] / 2**24
        unit = torch.where(blocks.amax(2, keepdim=True) > 127 * unit, -unit, unit)
        count = (blocks / unit).round_().clamp_(-128, 127)
        if not (count * unit).equal(blocks):
            return None
        counts.append(count.to(torch.int8).flatten(1, 2))
        units.append(unit[:, :, 0])
    return torch.cat(counts), torch.cat(units)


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
    """`[panels, columns, PANEL]` in `dtype`, padded with zeros. Of uint8, a step becomes a word."""
    columns = matrix.shape[1] if order is None else len(order)
    columns //= STEP if matrix.dtype == torch.uint8 else 1
    panels, first = torch.empty(-(-len(matrix) // PANEL), columns, PANEL, dtype=dtype), 0
    for rows in _in_parts(matrix):
        if order is not None or len(rows) % PANEL:
            rows = F.pad(rows, (0, int(order is not None), 0, -len(rows) % PANEL))
            rows = rows if order is None else rows[:, order]
        if rows.dtype == torch.uint8:
            bits = dtype.itemsize  # of a code, since a word has eight
            while bits < 8:
                rows, bits = rows[:, ::2] | rows[:, 1::2] << bits, 2 * bits
            rows = rows.reshape(-1).view(dtype).view(len(rows), -1)
        count = len(rows) // PANEL
        panels[first : first + count] = torch.unflatten(rows, 0, (count, PANEL)).mT
        first += count
    return panels


def _unpacked(words: Tensor) -> Tensor:
    bits = words.itemsize
    return torch.flatten(words[..., None] >> torch.arange(STEP) * bits & 2**bits - 1, 1)
