"""Products with `Panels`. Weights become float32 in registers, and activations are never rounded.

Each output is summed input after input, so it does not depend on the batch or on the threads.
"""

import functools
from collections.abc import Callable, Sequence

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
from baton.kernels.cpu.threads import kernel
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

    codes, factors, table = weight.codes, weight.factors, weight.table
    panels = codes.shape[0]
    out = torch.empty(tiles * rows, panels * PANEL, dtype=torch.float32)
    scaling, slabs, planes = None, 1, 0
    if factors is not None:
        scaling, (_, slabs, planes, _) = factors.dtype, factors.shape
    _multiply(
        kind=codes.dtype,
        is_uniform=weight.is_uniform,
        scaling=scaling,
        planes=planes,
        rows=rows,
        vectors=vectors,
    )(
        panels * -(-tiles // _TILES_AN_ITEM),
        x.data_ptr(),
        codes.data_ptr(),
        0 if factors is None else factors.data_ptr(),
        0 if table is None else table.data_ptr(),
        out.data_ptr(),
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
    factors: Value,
    table: Value,
    out: Value,
    tiles: Value,
    panels: Value,
    slabs: Value,
    steps: Value,  # of a slab
    *,
    kind: torch.dtype,
    is_uniform: bool,
    scaling: torch.dtype | None,
    planes: int,
    rows: int,
    vectors: int,
) -> None:
    """One panel times some tiles of rows."""
    panel, first = item % panels, item // panels * _TILES_AN_ITEM
    step_size = PANEL if kind == torch.int32 else PANEL * STEP
    pick = None
    if kind == torch.int32:
        pick = functools.partial(_pick, Pointer(table).load(16), is_uniform)
    for tile in loop(first, minimum(first + _TILES_AN_ITEM, tiles)):
        for lane in loop(0, PANEL, vectors * LANES):
            sums = [[Variable(full(0)) for _ in range(rows)] for _ in range(vectors)]
            for slab in loop(0, slabs):
                scales: list[list[Value]] = [[] for _ in sums]
                if scaling:
                    at = Pointer(factors, scaling) + (panel * slabs + slab) * planes * PANEL + lane
                    _prefetch(at, planes * PANEL)
                    for vector, own in enumerate(scales):
                        own += [
                            (at + p * PANEL + vector * LANES).load(LANES) for p in range(planes)
                        ]
                for step in loop(slab * steps, slab * steps + steps):
                    at = Pointer(codes, kind) + (panel * slabs * steps + step) * step_size + lane
                    _prefetch(at, step_size)
                    inputs = Pointer(x) + (tile * slabs * steps + step) * (rows * STEP)
                    _step(inputs, at, pick, scales, sums)
            for vector, own_sums in enumerate(sums):
                for row, each in enumerate(own_sums):
                    start = ((tile * rows + row) * panels + panel) * PANEL + lane
                    (Pointer(out) + start + vector * LANES).store(each.get())


def _step(
    x: Pointer,
    codes: Pointer,
    pick: Callable[[Value], Value] | None,
    scales: list[list[Value]],
    sums: list[list[Variable]],
) -> None:
    """Adds the terms of `STEP` inputs to `sums`, which has a vector for each row."""
    rows = len(sums[0])
    # With many sums, LLVM runs out of registers if it may reorder a whole step.
    for column in loop(0, STEP) if rows > 2 else map(integer, range(STEP)):
        weights = []
        for vector, factors in enumerate(scales):
            if pick is None:
                weight = (codes + column * PANEL + vector * LANES).load(LANES)
                weight = weight if weight.is_float else weight.cast("sitofp", F32)
            else:
                words = (codes + vector * LANES).load(LANES)
                weight = pick(words >> (column * 4).cast("trunc", I32))
            if factors:
                weight = fma(weight, *factors) if len(factors) > 1 else weight * factors[0]
            weights.append(weight)
        for row in range(rows):
            value = (x + row * STEP + column).load()
            for weight, own in zip(weights, sums, strict=True):
                own[row].set(fma(weight, value, own[row].get()))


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
