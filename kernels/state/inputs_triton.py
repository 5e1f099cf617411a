"""The Triton twin of `inputs`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.state.rows import TRASH_SLOT, Rows

_TILE = 256


@triton.jit(do_not_specialize=["token_rows", "offsets", "count"])
def _prepare_inputs(
    length: tl.tensor,
    limit: tl.tensor,
    block_table: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    token_rows: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TRASH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = index < count
    row = tl.load(token_rows + index, inside, 0).to(tl.int64) * stride
    wanted = tl.load(length + row) + tl.load(offsets + index, inside, 0)
    end = tl.load(limit + row) - 1
    position = tl.maximum(tl.minimum(wanted, end - 1), 0)
    slot = tl.load(block_table + row + position // BLOCK_SIZE) * BLOCK_SIZE + position % BLOCK_SIZE
    tl.store(ids + index, tl.load(tokens + row + position), inside)
    tl.store(positions + index, position, inside)
    tl.store(slots + index, tl.where((wanted >= 0) & (wanted < end), slot, TRASH), inside)


def prepare_inputs(
    rows: Rows, token_rows: Tensor, offsets: Tensor, block_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(token_rows)
    ids, positions, slots = (torch.empty_like(token_rows) for _ in range(3))
    _prepare_inputs[(triton.cdiv(count, _TILE),)](
        *(rows.length, rows.limit, rows.block_table, rows.tokens, rows.stride),
        *(token_rows, offsets, ids, positions, slots, count, block_size, TRASH_SLOT, _TILE),
    )
    return ids, positions, slots
