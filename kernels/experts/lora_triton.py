"""Sorts pairs into the tiles of `lora`, to which each expert of each adapter is a slot."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.experts.routing_triton import Routing
from baton.kernels.linear.lora import token_slots

_READ_AT_ONCE = tl.constexpr(256)


@triton.jit
def _own_pairs(
    listed: tl.tensor, slots: tl.tensor, base: tl.tensor, count: tl.tensor, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Some of an expert's pairs, and 1 for those whose token has this program's adapter."""
    entry = base + tl.arange(0, _READ_AT_ONCE)
    pair = tl.load(listed + entry, entry < count, 0)
    slot = tl.load(slots + pair // TOP_K, entry < count, 0)
    return pair, (slot == tl.program_id(1) + 1).to(tl.int32)


@triton.jit(do_not_specialize=["tokens"])
def _tile_pairs(
    lists: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    taken: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Writes the tiles of one expert's pairs for one adapter.

    The tiles' order depends on which program comes first, and no result depends on it.
    """
    expert, own, placed = tl.program_id(0), 0, 0
    listed, count = lists + expert * tokens, tl.load(counts + expert)
    for base in range(0, count, _READ_AT_ONCE):
        own += tl.sum(_own_pairs(listed, slots, base, count, TOP_K)[1])
    if own == 0:
        return
    first = tl.atomic_add(taken, tl.cdiv(own, HEIGHT))
    slot = tl.program_id(1) * tl.num_programs(0) + expert + 1
    for base in range(0, count, _READ_AT_ONCE):
        pair, ones = _own_pairs(listed, slots, base, count, TOP_K)
        place = placed + tl.cumsum(ones, 0) - 1
        tile = tiles + (first + place // HEIGHT) * (1 + HEIGHT)
        tl.store(tile, slot, (ones == 1) & (place % HEIGHT == 0))
        tl.store(tile + 1 + place % HEIGHT, pair, ones == 1)
        placed += tl.sum(ones)


def tile_pairs(adapters: Tensor, routing: Routing, stacked: int) -> Tensor:
    """Tiles pairs as `adapters` tiles tokens. `stacked` is the slots times the experts held."""
    (held, tokens), pairs, height = routing.lists.shape, len(routing.choices), adapters.shape[1] - 1
    tiles = adapters.new_full((min(pairs, pairs // height + stacked), 1 + height), -1)
    slots, taken = token_slots(adapters, tokens), torch.zeros_like(routing.counts[:1])
    _tile_pairs[(held, stacked // held)](
        routing.lists, routing.counts, slots, taken, tiles, tokens, pairs // tokens, height
    )
    return tiles
