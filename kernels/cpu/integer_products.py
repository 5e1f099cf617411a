"""Products of evenly spaced 4-bit codes, by x86's products of bytes.

Each block of 32 inputs becomes whole multiples of a unit, written in digits of a byte. Three digits
hold an input to 1 part in 8 million of its block's greatest, which is as much as a sum in float32
keeps of it. One digit is an 8-bit activation. Blocks are summed in order, whatever the batch.
"""

import functools

import torch
from torch import Tensor

from baton.kernels.cpu import integer_avx2, integer_vnni
from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.digits import BLOCK, TILES_AN_ITEM, record_words, to_digits
from baton.kernels.cpu.unpack import describe
from baton.kernels.linear.panels import PANEL, STEP, Panels

_ROWS = {1: (1, 2, 4, 6), 3: (1, 2)}  # of a tile, by digits. Its sums fit the registers.


def suits(weight: Panels) -> bool:
    if not weight.is_uniform or weight.factors is None or not host().has("avx2"):
        return False
    return weight.codes.shape[1] * STEP // weight.factors.shape[1] % BLOCK == 0


def multiply(x: Tensor, weight: Panels, digits: int) -> Tensor:
    """The product in float32, padded to whole tiles and panels. `x` is contiguous."""
    (count, columns), (form, slabs, addresses) = x.shape, describe(weight)
    rows = _tile_rows(count, digits)
    tiles, blocks, panels = -(-count // rows), columns // BLOCK, weight.codes.shape[0]
    records = torch.empty(tiles, blocks, rows, record_words(digits), dtype=torch.int32)
    to_digits(dtype=x.dtype, rows=rows, digits=digits)(
        tiles, x.data_ptr(), addresses[2], records.data_ptr(), count, blocks
    )
    out = torch.empty(tiles * rows, panels * PANEL, dtype=torch.float32)
    kernels = integer_vnni if host().has("avx512vnni") else integer_avx2
    kernels.multiply(form=form, rows=rows, digits=digits)(
        panels * -(-tiles // TILES_AN_ITEM),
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
