"""Adds `x @ A.T @ B.T + bias` to a projection's outputs, with each token's own adapter.

The host sorts a batch's tokens into tiles that have one adapter each. So a step reads only the
adapters that it uses, and reads each once for a whole tile.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.kernels.attention.plan import Ints, expand
from baton.kernels.elementwise.activation import activate

SHORT, TALL = 16, 64  # tokens in a tile
_MOST_IN_SHORT_TILES = 256


class Stack(NamedTuple):
    """The LoRA factors of all slots, for up to four projections of one input. Slot 1 is first."""

    a: Tensor  # [slots, projections * rank, inputs], where rank is a power of two from 16 on
    b: Tensor  # [slots, outputs, rank]
    bias: Tensor  # [slots, outputs]
    widths: tuple[int, ...]  # how many of the outputs each projection has


def plan_tiles(slots: Ints, most_slots: int | None = None) -> Ints:
    """Groups tokens by adapter slot (0 is none) into `[tiles, 1 + height]`: a slot, then tokens.

    -1 is padding. With `most_slots`, the shape depends on nothing else but the count of tokens.
    """
    height = SHORT if len(slots) <= _MOST_IN_SHORT_TILES else TALL
    counts = np.bincount(slots).astype(np.int32)
    needed = -(-counts // height)
    count = int(needed.sum())
    if most_slots is not None:
        count = min(len(slots), (len(slots) + (most_slots + 1) * (height - 1)) // height)
    tiles = np.full((count, 1 + height), -1, np.int32)
    slot, index = expand(counts)
    tile = (np.cumsum(needed) - needed)[slot] + index // height
    tiles[tile, 0], tiles[tile, 1 + index % height] = slot, np.argsort(slots, kind="stable")
    return tiles


def token_slots(tiles: Tensor, tokens: int) -> Tensor:
    """Each token's slot, from the tiles of `plan_tiles`."""
    slots = tiles.new_zeros(tokens + 1)  # padding writes to the last
    slots[tiles[:, 1:]] = tiles[:, :1]
    return slots[:tokens]


def add_adapters(y: Tensor, x: Tensor, stack: Stack, tiles: Tensor, gated: bool) -> Tensor:
    """Adds the LoRA terms to `y`, the projections of `x`, in place. If gated, activates the sum."""
    tiles = tiles[tiles[:, 0] > 0].long()
    slots, tokens = tiles[:, 0] - 1, tiles[:, 1:]
    lows = (x[tokens] @ stack.a[slots].mT).chunk(len(stack.widths), dim=2)
    factors = stack.b[slots].split_with_sizes(stack.widths, dim=1)
    updates = torch.cat([low @ b.mT for low, b in zip(lows, factors, strict=True)], dim=2)
    updates += stack.bias[slots, None]
    y.index_add_(0, tokens[tokens >= 0], updates[tokens >= 0])
    return activate(y) if gated else y
