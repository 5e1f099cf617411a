"""Products with `Panels`. Weights become float32 in registers, and activations are never rounded.

Each output is summed input after input, so it does not depend on the batch or on the threads.
"""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.elementwise import activate
from baton.kernels.cpu.language import (
    F32,
    I32,
    LANES,
    Pointer,
    Value,
    Variable,
    call,
    fma,
    from_lanes,
    full,
    integer,
    loop,
    minimum,
    where,
)
from baton.kernels.cpu.threads import address, kernel
from baton.kernels.linear import matmul, w8a8
from baton.kernels.linear.packed import ExpertsWeight, Weight
from baton.kernels.linear.panels import PANEL, STEP, ExpertPanels, Panels, Table, to_panels
from baton.kernels.linear.quantized import Matrix

_TILES_AN_ITEM = 8  # few enough for their inputs to stay in the cache from panel to panel
_PREFETCH_BYTES = 8192


def pack_weight(matrix: Matrix) -> Weight:
    return w8a8.as_w8a8(matrix) or to_panels(matrix)


def pack_experts(matrices: Sequence[Matrix]) -> ExpertsWeight:
    return w8a8.experts_as_w8a8(matrices) or ExpertPanels(tuple(map(to_panels, matrices)))


def look_up(ids: Tensor, table: Table) -> Tensor:
    assert isinstance(table, Panels)
    return table.rows(ids)


def linear(x: w8a8.Input, weight: Weight, bias: Tensor | None) -> Tensor:
    if not isinstance(weight, Panels):
        return matmul.linear(x, weight, bias)
    assert isinstance(x, Tensor)
    (count, columns), (outputs, inputs), dtype = x.shape, weight.shape, x.dtype
    assert columns == inputs
    if weight.order is not None:
        x, columns = F.pad(x, (0, 1))[:, weight.order], len(weight.order)
    x, (rows, vectors, tiles) = x.contiguous(), _tiling(count)
    if count > 1 or dtype != torch.float32:
        plain, x = x, torch.empty(tiles, columns, rows, dtype=torch.float32)
        _interleave(dtype=dtype, rows=rows)(tiles, plain.data_ptr(), x.data_ptr(), count, columns)

    codes, high, factors, units = weight.codes, weight.high, weight.factors, weight.units
    panels, (_, slabs, planes, _) = (
        codes.shape[0],
        (0, 1, 0, 0) if factors is None else factors.shape,
    )
    out = torch.empty(tiles * rows, panels * PANEL, dtype=torch.float32)
    _multiply(
        types=(codes.dtype, _type(high), _type(factors)),
        is_uniform=weight.is_uniform,
        planes=planes,
        run=0 if units is None else slabs // units.shape[1],
        tile=(rows, vectors),
    )(
        panels * -(-tiles // _TILES_AN_ITEM),
        *map(address, (x, codes, high, weight.table, factors, units, out)),
        tiles,
        panels,
        slabs,
        columns // slabs // STEP,
    )
    if tiles * rows != count or outputs % PANEL:
        out = out[:count, :outputs].contiguous()
    if bias is not None:
        out += bias
    return out if dtype == torch.float32 else out.to(dtype)


def gated_linear(x: w8a8.Input, weight: Weight) -> Tensor:
    return activate(linear(x, weight, None))


@functools.cache
def _tiling(count: int) -> tuple[int, int, int]:
    """A tile's rows and vectors of outputs, whose sums fit the registers, and how many tiles."""
    shapes = (
        {1: 4, 2: 4, 4: 4, 6: 4, 8: 2, 12: 2} if host().has("avx512f") else {1: 2, 2: 2, 4: 1, 5: 1}
    )
    # Reading and unpacking the weights costs a tile about as much as two more rows.
    rows = min(shapes, key=lambda rows: -(-count // rows) * (rows + 2))
    return rows, shapes[rows], -(-count // rows)


@kernel
def _interleave(
    tile: Value,
    x: Value,
    out: Value,
    count: Value,
    columns: Value,
    *,
    dtype: torch.dtype,
    rows: int,
) -> None:
    """Copies `x` as `[tiles, steps, rows, STEP]`, the order in which `_multiply` reads it."""
    for row in loop(0, rows):
        source = Pointer(x, dtype) + minimum(tile * rows + row, count - 1) * columns
        target = Pointer(out) + tile * rows * columns + row * STEP
        for column in loop(0, columns, STEP):
            (target + column * rows).store((source + column).load(STEP))


@kernel
def _multiply(
    item: Value,
    x: Value,
    codes: Value,
    high: Value,
    table: Value,
    factors: Value,
    units: Value,
    out: Value,
    tiles: Value,
    panels: Value,
    slabs: Value,
    steps: Value,  # of a slab
    *,
    types: tuple[torch.dtype, torch.dtype | None, torch.dtype | None],  # codes, high, factors
    is_uniform: bool,
    planes: int,  # of factors
    run: int,  # slabs that share units, if there are any
    tile: tuple[int, int],
) -> None:
    """One panel times some tiles of rows."""
    (kind, high_kind, scaling), (rows, vectors) = types, tile
    panel, first = item % panels, item // panels * _TILES_AN_ITEM
    step_size = PANEL if kind == torch.int32 else PANEL * STEP

    def factors_of(slab: Value, lane: Value) -> list[Value]:
        """The scales of 16 outputs, then any offsets. Slabs and steps count through all panels."""
        found = []
        for plane in range(planes):
            assert scaling
            found.append(
                _floats(Pointer(factors, scaling) + (slab * planes + plane) * PANEL + lane)
            )
            if run:
                found[-1] *= _floats(Pointer(units) + (slab // run * planes + plane) * PANEL + lane)
        return found

    def values_of(step: Value, column: Value, lane: Value) -> Value:
        """What the codes of 16 outputs stand for."""
        at = Pointer(codes, kind) + step * step_size + lane
        if kind != torch.int32:
            return _floats(at + column * PANEL)
        low = at.load(LANES) >> (column * 4).cast("trunc", I32)
        if not high_kind:
            return _pick(entries, is_uniform, low)
        bits, rest = (
            high_kind.itemsize,
            (Pointer(high, high_kind) + step * PANEL + lane).load(LANES),
        )
        rest = rest << 4 >> (column * bits).cast("trunc", I32) & (2**bits - 1 << 4)
        return (low & 15 | rest).cast("sitofp", F32)

    entries = Pointer(table).load(16) if kind == torch.int32 and not high_kind else full(0)
    for index in loop(first, minimum(first + _TILES_AN_ITEM, tiles)):
        for start in loop(0, PANEL, vectors * LANES):
            lanes = [start + vector * LANES for vector in range(vectors)]
            sums = [[Variable(full(0)) for _ in lanes] for _ in range(rows)]
            inputs = Pointer(x) + (index - panel) * slabs * steps * (rows * STEP)
            for slab in loop(panel * slabs, panel * slabs + slabs):
                scales = [factors_of(slab, lane) for lane in lanes]
                if scaling:
                    _prefetch(Pointer(factors, scaling) + slab * planes * PANEL, planes * PANEL)
                for step in loop(slab * steps, slab * steps + steps):
                    _prefetch(Pointer(codes, kind) + step * step_size, step_size)
                    if high_kind:
                        _prefetch(Pointer(high, high_kind) + step * PANEL, PANEL)
                    # With many sums, LLVM runs out of registers if it may reorder a whole step.
                    for column in loop(0, STEP) if rows > 2 else map(integer, range(STEP)):
                        values = [values_of(step, column, lane) for lane in lanes]
                        _add_terms(inputs + step * (rows * STEP) + column, values, scales, sums)
            for row, own in enumerate(sums):
                for lane, each in zip(lanes, own, strict=True):
                    at = ((index * rows + row) * panels + panel) * PANEL + lane
                    (Pointer(out) + at).store(each.get())


def _add_terms(
    x: Pointer, values: list[Value], scales: list[list[Value]], sums: list[list[Variable]]
) -> None:
    """Adds one input's terms to each row's sums."""
    weights = [
        fma(value, *own) if len(own) > 1 else value * own[0] if own else value
        for value, own in zip(values, scales, strict=True)
    ]
    for row, own_sums in enumerate(sums):
        factor = (x + row * STEP).load()
        for weight, each in zip(weights, own_sums, strict=True):
            each.set(fma(weight, factor, each.get()))


def _floats(at: Pointer) -> Value:
    loaded = at.load(LANES)
    return loaded if loaded.is_float else loaded.cast("sitofp", F32)


def _type(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _prefetch(start: Pointer, count: int) -> None:
    size = start.dtype.itemsize
    for ahead in range(_PREFETCH_BYTES, _PREFETCH_BYTES + count * size, 64):
        (start + ahead // size).prefetch()


def _pick(table: Value, is_uniform: bool, codes: Value) -> Value:
    """The entries of a table of 16 that the lowest four bits of each lane name."""
    if host().has("avx512f"):
        return call("llvm.x86.avx512.permvar.sf.512", table.ir.type, table, codes)
    if is_uniform:
        return (codes & 15).cast("sitofp", F32) + table[0]
    if not host().has("avx2"):
        return from_lanes([table[codes[lane] & 15] for lane in range(LANES)])
    picked = []
    for eight in codes.halves():
        low, high = (call("llvm.x86.avx2.permps", t.ir.type, t, eight) for t in table.halves())
        picked.append(where(eight << 28 < 0, high, low))
    return from_lanes([half[lane] for half in picked for lane in range(half.lanes)])
