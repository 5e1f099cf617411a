"""The product of `integer_products` for AVX2, which multiplies bytes only into sums of 16 bits.

A block just fits those. Its results are the same bit for bit, since the sums are exact.
"""

import functools
from itertools import product

import torch
from llvmlite import ir

from baton.kernels.cpu.digits import BLOCK, TILES_AN_ITEM, Record, as_bytes
from baton.kernels.cpu.language import (
    I16,
    I32,
    LANES,
    Pointer,
    Value,
    Variable,
    call,
    from_lanes,
    full,
    integer,
    loop,
    minimum,
    scratch,
)
from baton.kernels.cpu.threads import kernel
from baton.kernels.cpu.unpack import Form, Unpacker
from baton.kernels.linear.panels import PANEL, STEP

_REGISTER = LANES // 2  # outputs
_WORDS = BLOCK // STEP  # of an output's block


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
    tiles: Value,
    panels: Value,
    slabs: Value,
    slab_blocks: Value,
    *,
    form: Form,
    rows: int,
    digits: int,
) -> None:
    """One panel times some tiles of rows. A block of 16 outputs is unpacked once for all tiles."""
    matrix, blocks = Unpacker(form, codes, high, table, factors, units), slabs * slab_blocks
    panel, first_tile = item % panels, item // panels * TILES_AN_ITEM
    count = minimum(tiles - first_tile, TILES_AN_ITEM)
    sums, stage = scratch(TILES_AN_ITEM * rows * PANEL), scratch(2 * _WORDS * LANES, torch.int32)
    for place in loop(0, count * (rows * PANEL), LANES):
        (sums + place).store(full(0))
    for block in loop(0, blocks):
        slab, first = panel * slabs + block // slab_blocks, (panel * blocks + block) * _WORDS
        for strip in loop(0, PANEL // LANES):
            for word in range(_WORDS):
                matrix.prefetch(first + word, strip, PANEL // LANES)
                words = Pointer(codes, torch.int32) + (first + word) * PANEL + strip * LANES
                for half in (0, 1):
                    nibbles = words.load(LANES) >> 4 * half & 0x0F0F0F0F
                    (stage + (half * _WORDS + word) * LANES).store(nibbles)
            (scaling,) = matrix.factors(slab, [strip * LANES])
            for tile in loop(0, count):
                record = Record.at(records, (first_tile + tile) * blocks + block, rows, digits)
                for row, dot in enumerate(_dots(stage, record, rows, digits)):
                    own = sums + (tile * rows + row) * PANEL + strip * LANES
                    own.store(record.added(row, dot, scaling, own.load(LANES)))
    for line in loop(0, count * rows):
        target = Pointer(out) + ((first_tile * rows + line) * panels + panel) * PANEL
        target.store((sums + line * PANEL).load(PANEL))


def _dots(stage: Pointer, record: Record, rows: int, digits: int) -> list[Value]:
    """For each row, the sums of a block's codes times its inputs."""
    zero, halves = Value(I16(0)).spread(LANES), range(0, LANES, _REGISTER)
    sums = {each: Variable(zero) for each in product(range(rows), range(digits), halves)}
    for word in map(integer, range(2 * _WORDS)):
        codes = [as_bytes((stage + word * LANES + half).load(_REGISTER)) for half in halves]
        for row, digit in product(range(rows), range(digits)):
            inputs = as_bytes(record.four(row, digit, word).spread(_REGISTER))
            for half, own in zip(halves, codes, strict=True):
                each = sums[row, digit, half]
                each.set(each.get() + call("llvm.x86.avx2.pmadd.ub.sw", zero.ir.type, own, inputs))

    def widened(row: int, half: int, digit: int) -> Value:
        factor, words = Value(I16(256 if digit else 1)).spread(LANES), ir.VectorType(I32, _REGISTER)
        added = call("llvm.x86.avx2.pmadd.wd", words, sums[row, digit, half].get(), factor)
        return added << 8 * (digit - 1) if digit > 1 else added

    def total(row: int, half: int) -> list[Value]:
        added = functools.reduce(Value.__add__, (widened(row, half, d) for d in range(digits)))
        return [added[lane] for lane in range(_REGISTER)]

    return [from_lanes([*total(row, 0), *total(row, _REGISTER)]) for row in range(rows)]
