"""Products with `Panels`. Unless `integer_products` suits, weights become float32 in registers.

Each output is summed input after input, so it does not depend on the batch or on the threads.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.cpu import integer_products
from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.elementwise import activate
from baton.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    fma,
    full,
    integer,
    loop,
    minimum,
    scratch,
    where,
)
from baton.kernels.cpu.threads import kernel, workspace
from baton.kernels.cpu.unpack import Unpacker
from baton.kernels.linear import matmul, w8a8
from baton.kernels.linear.packed import ExpertsWeight, Weight
from baton.kernels.linear.panels import (
    PANEL,
    STEP,
    ExpertPanels,
    Extent,
    Form,
    Panels,
    Table,
    to_panels,
)
from baton.kernels.linear.quantized import Matrix

_ROWS_AN_ITEM = 120  # whole tiles of any size, whose inputs stay in the cache between panels
_STEPS_A_CHUNK = 16  # few enough for their weights to stay in the first cache

_Weights = Callable[[Value], list[Value]]  # a strip's, from a column of a step


def pack_weight(matrix: Matrix) -> Weight:
    return w8a8.as_w8a8(matrix) or to_panels(matrix)


def pack_experts(matrices: Sequence[Matrix]) -> ExpertsWeight:
    return w8a8.experts_as_w8a8(matrices) or ExpertPanels(tuple(map(to_panels, matrices)))


def look_up(ids: Tensor, table: Table) -> Tensor:
    assert isinstance(table, Panels)
    return table.rows(ids)


def linear(x: w8a8.Input, weight: Weight, bias: Tensor | None, digits: int = 3) -> Tensor:
    """`digits` is the bytes that an activation keeps where `integer_products` does the work."""
    if not isinstance(weight, Panels):
        return matmul.linear(x, weight, bias)
    assert isinstance(x, Tensor)
    (count, columns), dtype = x.shape, x.dtype
    assert columns == weight.shape[1]
    x = (x if weight.order is None else F.pad(x, (0, 1))[:, weight.order]).contiguous()
    out = _plan(weight.form, weight.extent, dtype, count, digits)(x, weight)
    if out.shape != (count, outputs := weight.shape[0]):
        out = out[:count, :outputs].contiguous()
    if bias is not None:
        out += bias
    return out if dtype == torch.float32 else out.to(dtype)


def gated_linear(x: w8a8.Input, weight: Weight, digits: int = 3) -> Tensor:
    return activate(linear(x, weight, None, digits))


@functools.lru_cache(1024)
def _plan(
    form: Form, extent: Extent, dtype: torch.dtype, count: int, digits: int
) -> Callable[[Tensor, Panels], Tensor]:
    """The product of `count` contiguous rows, in float32 and padded to whole tiles and panels.

    It is kept, since a decoding step has hundreds of products, and planning one takes microseconds.
    """
    if integer_products.suits(form, extent):
        return integer_products.plan(form, extent, dtype, count, digits)
    (panels, columns, slabs), (rows, vectors, tiles) = extent, _tiling(count)
    slab_steps, items = columns // slabs // STEP, panels * -(-tiles * rows // _ROWS_AN_ITEM)
    # Floats are so quick to widen that two tiles do that each for itself.
    run, is_staged = math.gcd(slab_steps, _STEPS_A_CHUNK), tiles > 1 + (form[2] is None)
    interleave = _interleave(dtype=dtype, rows=rows)
    multiply = _multiply(form=form, rows=rows, vectors=vectors, run=run, is_staged=is_staged)
    sizes, is_in_order = (tiles, panels, slabs, slab_steps), count == 1 and dtype == torch.float32

    def product(x: Tensor, weight: Panels) -> Tensor:
        inputs, out = x.data_ptr(), torch.empty(tiles * rows, panels * PANEL, dtype=torch.float32)
        if not is_in_order:
            copy = workspace(4 * tiles * rows * columns)
            inputs = copy.data_ptr()
            interleave(tiles, x.data_ptr(), inputs, count, columns)
        multiply(items, *weight.addresses(), inputs, out.data_ptr(), *sizes)
        return out

    return product


def _tiling(count: int) -> tuple[int, int, int]:
    """A tile's rows and vectors of outputs, whose sums fit the registers, and how many tiles."""
    shapes = {1: 4, 2: 2, 4: 1, 5: 1, 6: 1}
    if host().has("avx512f"):
        shapes = {1: 4, 2: 4, 4: 4, 6: 4, 8: 2, 12: 2}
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
    codes: Value,
    high: Value,
    table: Value,
    factors: Value,
    units: Value,
    x: Value,
    out: Value,
    tiles: Value,
    panels: Value,
    slabs: Value,
    slab_steps: Value,
    *,
    form: Form,
    rows: int,
    vectors: int,
    run: int,
    is_staged: bool,
) -> None:
    """One panel times some tiles of rows, a chunk of steps at a time, in strips of outputs.

    Few tiles take the weights straight from the registers in which they are unpacked. For more,
    they are staged: unpacked once. Each `run` steps lie in one slab and in one chunk.
    """
    matrix, steps = Unpacker(form, codes, high, table, factors, units), slabs * slab_steps
    panel, first_tile = item % panels, item // panels * (_ROWS_AN_ITEM // rows)

    def columns() -> Iterable[Value]:
        """With many sums, LLVM runs out of registers if it may reorder a whole step."""
        return loop(0, STEP) if rows > 2 and vectors > 1 else map(integer, range(STEP))

    def add_terms(tile: Value, step: Value, column: Value, weights: list[Value]) -> None:
        for row, own in enumerate(sums):
            factor = (
                Pointer(x) + (tile * steps + step) * (rows * STEP) + column + row * STEP
            ).load()
            for weight, each in zip(weights, own, strict=True):
                each.set(fma(weight, factor, each.get()))

    def outputs(tile: Value) -> Iterable[tuple[Pointer, Variable]]:
        for row, own in enumerate(sums):
            for vector, each in enumerate(own):
                at = Pointer(out) + ((tile * rows + row) * panels + panel) * PANEL + lanes[0]
                yield at + vector * LANES, each

    def unpacked(first: Value, end: Value) -> Iterable[tuple[Value, _Weights]]:
        for group in loop(first, end, run):
            own = panel * steps + group
            scales = list(zip(lanes, matrix.factors(own // slab_steps, lanes), strict=True))
            for step in loop(group, group + run):
                own = panel * steps + step
                yield step, lambda column: [matrix.weights(own, column, *each) for each in scales]  # noqa: B023

    def staged(first: Value, end: Value) -> Iterable[tuple[Value, _Weights]]:
        for step in loop(first, end):
            at = stage + (step - first) * (STEP * width)
            yield step, lambda column: [(at + column * width + v).load(LANES) for v in offsets]  # noqa: B023

    width = vectors * LANES
    offsets, stage = range(0, width, LANES), scratch(_STEPS_A_CHUNK * STEP * width * is_staged)
    sums = [[Variable(full(0)) for _ in offsets] for _ in range(rows)]
    for first in loop(0, steps, _STEPS_A_CHUNK):
        end = minimum(first + _STEPS_A_CHUNK, steps)
        for strip in loop(0, PANEL // width):
            lanes = [strip * width + offset for offset in offsets]
            for step, weights in unpacked(first, end) if is_staged else ():
                for column in loop(0, STEP):
                    for offset, weight in zip(offsets, weights(column), strict=True):
                        (stage + ((step - first) * STEP + column) * width + offset).store(weight)
            for tile in loop(first_tile, minimum(first_tile + _ROWS_AN_ITEM // rows, tiles)):
                for place, each in outputs(tile):
                    each.set(where(first > 0, place.load(LANES), 0))
                for step, weights in (staged if is_staged else unpacked)(first, end):
                    matrix.prefetch(panel * steps + step, strip, PANEL // width)
                    for column in columns():
                        add_terms(tile, step, column, weights(column))
                for place, each in outputs(tile):
                    place.store(each.get())
