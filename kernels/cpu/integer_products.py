"""Products of evenly spaced 4-bit codes, by x86's products of bytes.

Each block of 32 inputs becomes whole multiples of a unit, written in digits of a byte. Three digits
hold an input to 1 part in 8 million of its block's greatest, which is as much as a sum in float32
keeps of it. One digit is an 8-bit activation. Blocks are summed in order, whatever the batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.cpu import integer_avx2, integer_vnni
from baton.kernels.cpu.compiler import host
from baton.kernels.cpu.digits import BLOCK, ROWS_AN_ITEM, record_words, to_digits
from baton.kernels.cpu.threads import workspace
from baton.kernels.linear.panels import PANEL, Extent, Form, Panels


def suits(form: Form, extent: Extent) -> bool:
    (*_, is_uniform, _, _), (_, columns, slabs) = form, extent
    return is_uniform and columns // slabs % BLOCK == 0 and host().has("avx2")


def plan(
    form: Form, extent: Extent, dtype: torch.dtype, count: int, digits: int
) -> Callable[[Tensor, Panels], Tensor]:
    """The product of `count` contiguous rows, in float32 and padded to whole panels."""
    panels, columns, slabs = extent
    kernels = integer_vnni if host().has("avx512vnni") else integer_avx2
    # The fewest tiles are best, since each reads the codes.
    rows = min(kernels.TILE_ROWS[digits], key=lambda rows: sum(divmod(count, rows)))
    split = to_digits(dtype=dtype, digits=digits, has_wide=digits > 1 and kernels is integer_avx2)
    multiply = kernels.multiply(form=form, rows=rows, digits=digits)
    blocks, items = columns // BLOCK, panels * -(-count // ROWS_AN_ITEM)
    record_bytes, slab_blocks = 4 * count * blocks * record_words(digits), blocks // slabs

    def product(x: Tensor, weight: Panels) -> Tensor:
        addresses, memory = weight.addresses(), workspace(record_bytes)
        records, out = memory.data_ptr(), torch.empty(count, panels * PANEL, dtype=torch.float32)
        split(count, x.data_ptr(), addresses[2], records, blocks)
        multiply(items, *addresses, records, out.data_ptr(), count, panels, slabs, slab_blocks)
        return out

    return product
