"""The product of `integer_products` for AVX-512 VNNI, which has dot products of bytes."""

from itertools import product

import torch

from baton.kernels.cpu.digits import BLOCK, ROWS_AN_ITEM, Record
from baton.kernels.cpu.language import (
    I8,
    I32,
    I64,
    LANES,
    Pointer,
    Value,
    Variable,
    call,
    full,
    integer,
    loop,
    minimum,
    scratch,
    tiles,
)
from baton.kernels.cpu.threads import kernel
from baton.kernels.cpu.unpack import Unpacker
from baton.kernels.linear.panels import PANEL, STEP, Form

TILE_ROWS = {1: (1, 2, 4, 6), 3: (1, 2)}  # by digits. A tile's sums fit the registers.


@kernel
def multiply(
    item: Value,
    codes: Value,
    high: Value,
    table: Value,
    factors: Value,
    units: Value,
    records: Value,
    out: Value,
    count: Value,
    panels: Value,
    slabs: Value,
    slab_blocks: Value,
    *,
    form: Form,
    rows: int,
    digits: int,
) -> None:
    """One panel times some rows, in tiles of `rows`."""
    matrix, blocks = Unpacker(form, codes, high, table, factors, units), slabs * slab_blocks
    panel, first_row = item % panels, item // panels * ROWS_AN_ITEM
    lanes, sums = range(0, PANEL, LANES), scratch(rows * PANEL)
    zero = full(0).cast("bitcast", I32)

    def block_dots(block: Value, tile: list[Record]) -> dict[tuple[int, int, int], Variable]:
        """By row, digit and first output."""
        dots = {each: Variable(zero) for each in product(range(len(tile)), range(digits), lanes)}
        first = (panel * blocks + block) * (BLOCK // STEP)
        for word in range(BLOCK // STEP):
            matrix.prefetch(first + word, integer(0), 1)
        # As a loop, this keeps LLVM from reordering it until the registers run out.
        for half in loop(0, 2 * BLOCK // STEP):
            words = Pointer(codes, torch.int32) + (first + (half & 3)) * PANEL
            shift = (half & 4).cast("trunc", I32)
            halves = {at: (words + at).load(LANES) >> shift & 0x0F0F0F0F for at in lanes}
            for (row, digit, at), dot in dots.items():
                four = tile[row].four(digit, half)
                dot.set(_add_dots(dot.get(), halves[at], four.spread(LANES)))
        return dots

    for offset, size in tiles(minimum(count - first_row, ROWS_AN_ITEM), rows):
        top = first_row + offset
        for place in loop(0, size * PANEL, LANES):
            (sums + place).store(full(0))
        slab, slab_end = Variable(panel * slabs), Variable(slab_blocks)
        for block in loop(0, blocks):
            tile = [Record.at(records, (top + row) * blocks + block, digits) for row in range(size)]
            dots = block_dots(block, tile)
            for at in lanes:
                (scaling,) = matrix.factors(slab.get(), [integer(at)])
                for row, record in enumerate(tile):
                    parts = [dots[row, digit, at].get() << 8 * digit for digit in range(digits)]
                    own, dot = sums + (row * PANEL + at), sum(parts[1:], parts[0])
                    own.store(record.added(dot, scaling, own.load(LANES)))
            has_ended = (block + 1 >= slab_end.get()).cast("zext", I64)
            slab.set(slab.get() + has_ended)
            slab_end.set(slab_end.get() + has_ended * slab_blocks)
        for row in range(size):
            target = Pointer(out) + ((top + row) * panels + panel) * PANEL
            target.store((sums + row * PANEL).load(PANEL))


def _add_dots(sums: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each lane the products of its four bytes."""
    operands = unsigned.viewed_as(I8), signed.viewed_as(I8)
    return call("llvm.x86.avx512.vpdpbusd.512", sums.ir.type, sums, *operands)
