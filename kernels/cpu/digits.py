"""The inputs of `integer_products`, as its kernels read them."""

from typing import NamedTuple

import torch
from llvmlite import ir

from baton.kernels.cpu.language import (
    F32,
    I8,
    I32,
    Pointer,
    Value,
    builder,
    fma,
    from_lanes,
    full,
    loop,
    maximum,
    minimum,
    total,
)
from baton.kernels.cpu.threads import kernel

BLOCK = 32
TILES_AN_ITEM = 16
_LARGEST = {1: 127, 3: 4_000_000}  # multiple, by digits. A block's sum of products fits 31 bits.
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits


def record_words(digits: int) -> int:
    """A row's block: for each digit 16 bytes of the even inputs and 16 of the odd, as the halves
    of the codes' bytes take them. Then as floats: the unit, the sum times code 0's value, the sum.
    """
    return 8 * digits + 3


class Record(NamedTuple):
    """One block of each of a tile's rows."""

    address: Value
    digits: int

    @classmethod
    def at(cls, records: Value, index: Value, rows: int, digits: int) -> "Record":
        return cls(records + index * (4 * rows * record_words(digits)), digits)

    def four(self, row: int, digit: int, word: Value) -> Value:
        """One digit of four inputs."""
        first = Pointer(self.address, torch.int32) + word
        return (first + (row * record_words(self.digits) + 8 * digit)).load().cast("trunc", I32)

    def added(self, row: int, dots: Value, factors: list[Value], before: Value) -> Value:
        """`before` plus a row's terms, from its whole `dots` and the scales and any offsets."""
        floats = Pointer(self.address) + (row * record_words(self.digits) + 8 * self.digits)
        term = fma(dots.cast("sitofp", F32), floats.load(), (floats + 1).load())
        value = fma(term, factors[0], before)
        return fma(factors[1], (floats + 2).load(), value) if factors[1:] else value


def as_bytes(words: Value) -> Value:
    return Value(builder.get().bitcast(words.ir, ir.VectorType(I8, 4 * words.lanes)))


@kernel
def to_digits(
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
        source = Pointer(x, dtype) + minimum(tile * rows + row, count - 1) * blocks * BLOCK
        for block in loop(0, blocks):
            record = records + ((tile * blocks + block) * rows + row) * (4 * record_words(digits))
            given = (source + block * BLOCK).load(BLOCK)
            greatest = maximum(given, given * -1)
            while greatest.lanes > 2:
                greatest = maximum(*greatest.halves())
            unit = maximum(maximum(greatest[0], greatest[1]), 1e-30) / _LARGEST[digits]
            paired = from_lanes([given[at] for odd in (0, 1) for at in range(odd, BLOCK, 2)])
            shifted = fma(paired, full(1, 1) / unit, _ROUNDER)
            # With 128 added to each, digits from -128 to 127 are the bytes of the number.
            biased = shifted.cast("bitcast", I32) - full(_ROUNDER, 1).cast("bitcast", I32)
            for digit in range(digits):
                byte = biased + 0x808080 >> 8 * digit ^ 0x80
                (Pointer(record, torch.int8) + digit * BLOCK).store(byte)
            summed = shifted - _ROUNDER  # a NaN reaches the outputs through it
            while summed.lanes > 2:
                low, high = summed.halves()
                summed = low + high
            summed = total(summed) * unit
            for at, value in enumerate((unit, summed * Pointer(table).load(), summed)):
                (Pointer(record) + (8 * digits + at)).store(value)
