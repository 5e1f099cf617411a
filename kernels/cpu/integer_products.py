"""Products of evenly spaced 4-bit codes, by AVX-512's dot products of bytes.

Each block of 32 inputs becomes whole multiples of a unit, written in digits of a byte. Three digits
hold an input to 1 part in 8 million of its block's greatest, which is as much as a sum in float32
keeps of it. One digit is an 8-bit activation. Blocks are summed in order, whatever the batch.
"""

import functools

import torch
from llvmlite import ir
from torch import Tensor

from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.language import (
    F32,
    I8,
    I32,
    I64,
    LANES,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    fma,
    from_lanes,
    full,
    integer,
    loop,
    maximum,
    minimum,
    scratch,
    total,
)
from baton.kernels.cpu.threads import kernel
from baton.kernels.cpu.unpack import Form, Unpacker, describe
from baton.kernels.linear.panels import PANEL, STEP, Panels

_BLOCK = 32
_LARGEST = {1: 127, 3: 4_000_000}  # multiple, by digits. A block's sum of products fits 31 bits.
_ROWS = {1: (1, 2, 4, 6), 3: (1, 2)}  # of a tile, by digits. Its sums fit 24 registers.
_TILES_AN_ITEM = 16
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits


def suits(weight: Panels) -> bool:
    if not weight.is_uniform or weight.factors is None or not host().has("avx512vnni"):
        return False
    return weight.codes.shape[1] * STEP // weight.factors.shape[1] % _BLOCK == 0


def multiply(x: Tensor, weight: Panels, digits: int) -> Tensor:
    """The product in float32, padded to whole tiles and panels. `x` is contiguous."""
    (count, columns), (form, slabs, addresses) = x.shape, describe(weight)
    rows = _tile_rows(count, digits)
    tiles, blocks, panels = -(-count // rows), columns // _BLOCK, weight.codes.shape[0]
    records = torch.empty(tiles, blocks, rows, _record_words(digits), dtype=torch.int32)
    _to_digits(dtype=x.dtype, rows=rows, digits=digits)(
        tiles, x.data_ptr(), addresses[2], records.data_ptr(), count, blocks
    )
    out = torch.empty(tiles * rows, panels * PANEL, dtype=torch.float32)
    _multiply(form=form, rows=rows, digits=digits)(
        panels * -(-tiles // _TILES_AN_ITEM),
        *addresses,
        records.data_ptr(),
        out.data_ptr(),
        tiles,
        panels,
        slabs,
        blocks // slabs,
    )
    return out


@functools.cache
def _tile_rows(count: int, digits: int) -> int:
    """Unpacking the codes costs a tile about as much as one more digit."""
    return min(_ROWS[digits], key=lambda rows: -(-count // rows) * (rows * digits + 1))


def _record_words(digits: int) -> int:
    """A row's block: for each digit 16 bytes of the even inputs and 16 of the odd, as the halves
    of the codes' bytes take them. Then as floats: the unit, the sum times code 0's value, the sum.
    """
    return 8 * digits + 3


@kernel
def _to_digits(
    tile: Value,
    x: Value,
    table: Value,
    records: Value,
    count: Value,
    blocks: Value,
    *,
    dtype: torch.dtype,
    rows: int,
    digits: int,
) -> None:
    for row in loop(0, rows):
        source = Pointer(x, dtype) + minimum(tile * rows + row, count - 1) * blocks * _BLOCK
        for block in loop(0, blocks):
            record = records + ((tile * blocks + block) * rows + row) * (4 * _record_words(digits))
            given = (source + block * _BLOCK).load(_BLOCK)
            greatest = maximum(given, given * -1)
            while greatest.lanes > 2:
                greatest = maximum(*greatest.halves())
            unit = maximum(maximum(greatest[0], greatest[1]), 1e-30) / _LARGEST[digits]
            paired = from_lanes([given[at] for odd in (0, 1) for at in range(odd, _BLOCK, 2)])
            shifted = fma(paired, full(1, 1) / unit, _ROUNDER)
            # With 128 added to each, digits from -128 to 127 are the bytes of the number.
            biased = shifted.cast("bitcast", I32) - full(_ROUNDER, 1).cast("bitcast", I32)
            for digit in range(digits):
                byte = biased + 0x808080 >> 8 * digit ^ 0x80
                (Pointer(record, torch.int8) + digit * _BLOCK).store(byte)
            summed = shifted - _ROUNDER  # a NaN reaches the outputs through it
            while summed.lanes > 2:
                low, high = summed.halves()
                summed = low + high
            summed = total(summed) * unit
            for at, value in enumerate((unit, summed * Pointer(table).load(), summed)):
                (Pointer(record) + (8 * digits + at)).store(value)


@kernel
def _multiply(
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
    """One panel times some tiles of rows."""
    matrix, blocks = Unpacker(form, codes, high, table, factors, units), slabs * slab_blocks
    panel, first_tile = item % panels, item // panels * _TILES_AN_ITEM
    lanes, sums, size = range(0, PANEL, LANES), scratch(rows * PANEL), _record_words(digits)
    zero = full(0).cast("bitcast", I32)

    def block_dots(block: Value, record: Pointer) -> dict[tuple[int, int, int], Variable]:
        """By row, digit and first output."""
        dots = {
            (r, d, at): Variable(zero) for r in range(rows) for d in range(digits) for at in lanes
        }
        first = (panel * blocks + block) * (_BLOCK // STEP)
        for word in range(_BLOCK // STEP):
            matrix.prefetch(first + word)
        # As a loop, this keeps LLVM from reordering it until the registers run out.
        for half in loop(0, 2 * _BLOCK // STEP):
            words = Pointer(codes, torch.int32) + (first + (half & 3)) * PANEL
            shift = (half & 4).cast("trunc", I32)
            halves = {at: (words + at).load(LANES) >> shift & 0x0F0F0F0F for at in lanes}
            for (row, digit, at), dot in dots.items():
                four = (record + half + (row * size + 8 * digit)).load().cast("trunc", I32)
                dot.set(_add_dots(dot.get(), halves[at], four.spread(LANES)))
        return dots

    for tile in loop(first_tile, minimum(first_tile + _TILES_AN_ITEM, tiles)):
        for place in loop(0, rows * PANEL, LANES):
            (sums + place).store(full(0))
        slab, slab_end = Variable(panel * slabs), Variable(slab_blocks)
        for block in loop(0, blocks):
            record = records + (tile * blocks + block) * (4 * rows * size)
            dots = block_dots(block, Pointer(record, torch.int32))
            for at in lanes:
                ((scale, *offsets),) = matrix.factors(slab.get(), [integer(at)])
                for row in range(rows):
                    floats = Pointer(record) + (row * size + 8 * digits)
                    parts = [dots[row, digit, at].get() << 8 * digit for digit in range(digits)]
                    dot = sum(parts[1:], parts[0]).cast("sitofp", F32)
                    own = sums + (row * PANEL + at)
                    term = fma(dot, floats.load(), (floats + 1).load())
                    value = fma(term, scale, own.load(LANES))
                    own.store(fma(offsets[0], (floats + 2).load(), value) if offsets else value)
            has_ended = (block + 1 >= slab_end.get()).cast("zext", I64)
            slab.set(slab.get() + has_ended)
            slab_end.set(slab_end.get() + has_ended * slab_blocks)
        for row in range(rows):
            target = Pointer(out) + ((tile * rows + row) * panels + panel) * PANEL
            target.store((sums + row * PANEL).load(PANEL))


def _add_dots(sums: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each lane the products of its four bytes."""
    kind = ir.VectorType(I8, 4 * LANES)
    operands = (Value(builder.get().bitcast(each.ir, kind)) for each in (unsigned, signed))
    return call("llvm.x86.avx512.vpdpbusd.512", sums.ir.type, sums, *operands)
