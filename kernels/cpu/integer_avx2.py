"""The product of `integer_products` for AVX2, which multiplies bytes only into sums of 16 bits.

A block just fits those. Only the lowest digit goes that way: the other two become one of 16 bits,
which takes as many products, but no widening. The sums are exact, so the results are the same.
"""

from collections.abc import Callable
from itertools import product

import torch
from llvmlite import ir

from baton.kernels.cpu.digits import BLOCK, ROWS_AN_ITEM, Record
from baton.kernels.cpu.language import (
    I8,
    I16,
    I32,
    LANES,
    Pointer,
    Value,
    call,
    full,
    integer,
    joined,
    loop,
    minimum,
    pinned,
    scratch,
    tiles,
)
from baton.kernels.cpu.threads import kernel
from baton.kernels.cpu.unpack import Unpacker
from baton.kernels.linear.panels import PANEL, STEP, Form

TILE_ROWS = {1: (1, 2, 4, 6), 3: (1, 2, 4, 6)}  # by digits. A tile's sums fit the registers.
_REGISTER = LANES // 2  # outputs
_WORDS = BLOCK // STEP  # of an output's block
_HALVES = 0, _REGISTER  # of a vector
# A record's words in the order of the codes: each word of those has low nibbles and high ones.
_IN_ORDER = [word + half for word in range(_WORDS) for half in (0, _WORDS)]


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
    """One panel times some rows, in tiles of `rows`.

    A block of 16 outputs is unpacked once for all tiles. One row takes it from the registers.
    """
    matrix, blocks = Unpacker(form, codes, high, table, factors, units), slabs * slab_blocks
    panel, first = item % panels, item // panels * ROWS_AN_ITEM
    count = minimum(count - first, ROWS_AN_ITEM)
    kinds = list(product(_IN_ORDER, _HALVES, (False, True)[: 1 + (digits > 1)]))
    sums, stage = scratch(ROWS_AN_ITEM * PANEL), scratch(len(kinds) * _REGISTER, torch.int32)

    def unpacked(word: int, lane: int, is_raised: bool) -> Value:
        both = (words + (word % _WORDS * PANEL + lane)).load(_REGISTER)
        found = both >> word // _WORDS * 4 & 0x0F0F0F0F
        return (found.viewed_as(I16) << 8).viewed_as(I32) if is_raised else found

    def staged(word: int, lane: int, is_raised: bool) -> Value:
        return (stage + kinds.index((word, lane, is_raised)) * _REGISTER).load(_REGISTER)

    for place in loop(0, count * PANEL, LANES):
        (sums + place).store(full(0))
    for slab in loop(0, slabs):
        for block in loop(slab * slab_blocks, (slab + 1) * slab_blocks):
            step = (panel * blocks + block) * _WORDS
            for strip in loop(0, PANEL // LANES):
                words = Pointer(codes, torch.int32) + step * PANEL + strip * LANES
                for word in range(_WORDS):
                    matrix.prefetch(step + word, strip, PANEL // LANES)
                for index, kind in enumerate(kinds) if rows > 1 else ():
                    (stage + index * _REGISTER).store(unpacked(*kind))
                (scaling,) = matrix.factors(panel * slabs + slab, [strip * LANES])
                for top, size in tiles(count, rows) if rows > 1 else [(integer(0), 1)]:
                    starts = [(top + first + row) * blocks for row in range(size)]
                    tile = [Record.at(records, start + block, digits) for start in starts]
                    for row, dot in enumerate(_dots(staged if rows > 1 else unpacked, tile)):
                        own = sums + (top + row) * PANEL + strip * LANES
                        own.store(tile[row].added(dot, scaling, own.load(LANES)))
    for line in loop(0, count):
        target = Pointer(out) + ((first + line) * panels + panel) * PANEL
        target.store((sums + line * PANEL).load(PANEL))


def _dots(codes: Callable[[int, int, bool], Value], tile: list[Record]) -> list[Value]:
    """For each row, the sums of a block's codes times its inputs.

    `codes` gives eight outputs' codes of four inputs, as bytes. Raised, each 16 bits hold only
    their first code, times 256.
    """
    steps, places = list(product(range(tile[0].digits), _IN_ORDER)), product(tile, _HALVES)
    if len(tile) == 1:  # its registers hold both kinds of sums, so it needs each word only once
        steps.sort(key=lambda step: _IN_ORDER.index(step[1]))
    wide = dict.fromkeys(places, Value(I32(0)).spread(_REGISTER))
    narrow, ones = dict.fromkeys(wide, Value(I16(0)).spread(LANES)), Value(I16(1)).spread(LANES)
    for digit, word in steps:
        own = [codes(word, half, digit == 2) for half in _HALVES]
        sums, dot = (wide, _pair_dots) if digit else (narrow, _byte_dots)
        for record in tile:
            inputs = record.four(digit, word).spread(_REGISTER)
            # Left to itself, LLVM would sum these as a tree, which does not fit the registers.
            terms = [pinned(dot(each, inputs)) for each in own]
            for half, term in zip(_HALVES, terms, strict=True):
                sums[record, half] = pinned(sums[record, half] + term)
        for place in wide if (digit, word) == (0, _IN_ORDER[-1]) else ():
            wide[place] += _pair_dots(narrow[place], ones)
    return [joined([wide[record, half] for half in _HALVES]) for record in tile]


def _byte_dots(unsigned: Value, signed: Value) -> Value:
    operands = unsigned.viewed_as(I8), signed.viewed_as(I8)
    return call("llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, LANES), *operands)


def _pair_dots(left: Value, right: Value) -> Value:
    operands = left.viewed_as(I16), right.viewed_as(I16)
    return call("llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, _REGISTER), *operands)
