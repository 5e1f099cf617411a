"""The inputs of `integer_products`, as its kernels read them."""

from typing import NamedTuple

import torch

from baton.kernels.cpu.language import (
    F32,
    I32,
    Pointer,
    Value,
    fma,
    fold,
    from_lanes,
    full,
    loop,
    maximum,
    total,
)
from baton.kernels.cpu.threads import kernel

BLOCK = 32
ROWS_AN_ITEM = 48  # whole tiles of every size
_LARGEST = {1: 127, 3: 4_000_000}  # multiple, by digits. A block's sum of products fits 31 bits.
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's lowest bits


def record_words(digits: int) -> int:
    """A row's block: for each digit 16 bytes of the even inputs and 16 of the odd, as the halves
    of the codes' bytes take them. Then as floats: the unit, the sum times code 0's value, the sum.
    """
    return 8 * digits + 3


class Record(NamedTuple):
    """One block of one row."""

    address: Value
    digits: int

    @classmethod
    def at(cls, records: Value, index: Value, digits: int) -> "Record":
        return cls(records + index * (4 * record_words(digits)), digits)

    def four(self, digit: int, word: Value | int) -> Value:
        """One digit of four inputs."""
        return (Pointer(self.address, torch.int32) + word + 8 * digit).load().cast("trunc", I32)

    def added(self, dots: Value, factors: list[Value], before: Value) -> Value:
        """`before` plus the row's terms, from its whole `dots` and the scales and any offsets."""
        floats = Pointer(self.address) + 8 * self.digits
        term = fma(dots.cast("sitofp", F32), floats.load(), (floats + 1).load())
        value = fma(term, factors[0], before)
        return fma(factors[1], (floats + 2).load(), value) if factors[1:] else value


@kernel
def to_digits(
    row: Value,
    x: Value,
    table: Value,
    records: Value,
    blocks: Value,
    *,
    dtype: torch.dtype,
    digits: int,
    has_wide: bool,
) -> None:
    for block in loop(row * blocks, (row + 1) * blocks):
        record = Record.at(records, block, digits).address
        given = (Pointer(x, dtype) + block * BLOCK).load(BLOCK)
        unit = maximum(fold(maximum, maximum(given, given * -1)), 1e-30) / _LARGEST[digits]
        paired = from_lanes([given[at] for odd in (0, 1) for at in range(odd, BLOCK, 2)])
        shifted = fma(paired, full(1, 1) / unit, _ROUNDER)
        whole = shifted.cast("bitcast", I32) - full(_ROUNDER, 1).cast("bitcast", I32)
        if has_wide:
            _store_wide(whole, Pointer(record, torch.int16))
        for digit in range(0 if has_wide else digits):
            # With 128 added to each, digits from -128 to 127 are the bytes of the number.
            byte = whole + 0x808080 >> 8 * digit ^ 0x80
            (Pointer(record, torch.int8) + digit * BLOCK).store(byte)
        # A NaN reaches the outputs through the sum.
        summed = total(shifted - _ROUNDER) * unit
        for at, value in enumerate((unit, summed * Pointer(table).load(), summed)):
            (Pointer(record) + (8 * digits + at)).store(value)


def _store_wide(whole: Value, record: Pointer) -> None:
    """Three digits as a low byte, and one of 16 bits that counts in 256s.

    Two neighbouring bytes of codes are the number `first + 256 * second`. The second input's wide
    digit multiplies that as it is, so the first input is made smaller by as much.
    """
    first, second = (from_lanes([whole[at] for at in range(n, BLOCK, 2)]) for n in (0, 1))
    first -= (wide := second + 128 >> 8)
    for digit, pairs in enumerate((first & 255 | second << 8, wide, first + 128 >> 8)):
        (record + digit * BLOCK // 2).store(pairs)
