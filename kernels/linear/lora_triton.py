"""The Triton twin of `lora`: one kernel shrinks tokens to the rank, and one expands them again.

Shrinking has few outputs, so it is split along the inputs to fill the card. Expanding adds the
splits up in a fixed order. With short tiles both kernels cost little but latency, so they load
their factors while the kernel ahead of them still runs.
"""

from math import ceil  # triton.cdiv takes microseconds, and short prompts wait for the host
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.linear.lora import SHORT, TALL, Stack
from baton.kernels.overlap_triton import (
    await_previous,
    has_little_shared_memory,
    overlap,
    start_next,
)


class Tuning(NamedTuple):
    ranks: int  # the most that one product takes
    input_bytes: int  # of a token, in one turn of the loop that shrinks
    splits: int
    outputs: int  # of a program that expands
    warps: int  # likewise


TUNINGS = {SHORT: Tuning(16, 1024, 32, 256, 4), TALL: Tuning(64, 256, 4, 128, 8)}


@triton.jit
def _tile(tiles: tl.tensor, HEIGHT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's slot, and its tokens as a column."""
    tiles += tl.program_id(1) * (1 + HEIGHT)
    tokens = tl.load(tiles + 1 + tl.arange(0, HEIGHT))
    return tl.load(tiles).to(tl.int64), tokens.to(tl.int64)[:, None]


@triton.jit(do_not_specialize=["tiles"])
def _shrink(
    x: tl.tensor,
    x_stride: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    INPUTS: tl.constexpr,
    RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARE: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes `x @ A.T` to `low`, `[tiles, SPLITS, HEIGHT, RANKS]`. A split takes `SHARE` inputs."""
    start_next(OVERLAP)
    slot, token = _tile(tiles, HEIGHT)
    if slot <= 0:
        await_previous(OVERLAP)
        return
    split = tl.program_id(0) % SPLITS
    rank = tl.program_id(0) // SPLITS * RANK_TILE + tl.arange(0, RANK_TILE)
    a += ((slot - 1) * RANKS + rank[:, None]) * INPUTS
    total = tl.zeros([HEIGHT, RANK_TILE], tl.float32)
    for base in range(0, SHARE, INPUT_TILE):
        column = split * SHARE + base + tl.arange(0, INPUT_TILE)[None, :]
        factor = tl.load(a + column, (rank[:, None] < RANKS) & (column < INPUTS), 0.0)
        await_previous(OVERLAP)
        values = tl.load(x + token * x_stride + column, (token >= 0) & (column < INPUTS), 0.0)
        total = tl.dot(values, factor.T, total, input_precision="ieee")
    line = (tl.program_id(1) * SPLITS + split) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    tl.store(low + line * RANKS + rank[None, :], total, (token >= 0) & (rank[None, :] < RANKS))


@triton.jit
def _update(
    total: tl.tensor,
    low: tl.tensor,
    used: tl.tensor,
    factor: tl.tensor,
    SPLITS: tl.constexpr,
    SPLIT_STRIDE: tl.constexpr,
) -> tl.tensor:
    summed = tl.load(low, used, 0.0)
    for split in tl.static_range(1, SPLITS):
        summed += tl.load(low + split * SPLIT_STRIDE, used, 0.0)
    return tl.dot(summed.to(factor.dtype), factor.T, total, input_precision="ieee")


@triton.jit(do_not_specialize=["tiles"])
def _expand(
    low: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    tiles: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    gated: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    FOURTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
    HEIGHT: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds `low @ B.T` to one projection's outputs, or writes the first two's gated to `gated`."""
    start_next(OVERLAP)
    slot, token = _tile(tiles, HEIGHT)
    if slot < (1 if gated is None else 0):
        await_previous(OVERLAP)
        return
    # Each projection starts a tile of outputs anew.
    second: tl.constexpr = (FIRST + OUTPUT_TILE - 1) // OUTPUT_TILE
    third: tl.constexpr = second + (SECOND + OUTPUT_TILE - 1) // OUTPUT_TILE
    fourth: tl.constexpr = third + (THIRD + OUTPUT_TILE - 1) // OUTPUT_TILE
    outputs: tl.constexpr = FIRST + SECOND + THIRD + FOURTH
    index, part, start, end = tl.program_id(0), 0, 0, FIRST
    if index >= fourth:
        index, part, start, end = index - fourth, 3, outputs - FOURTH, outputs
    elif index >= third:
        index, part, start, end = index - third, 2, FIRST + SECOND, FIRST + SECOND + THIRD
    elif index >= second:
        index, part, start, end = index - second, 1, FIRST, FIRST + SECOND
    output = start + index * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)

    rank, inside = tl.arange(0, RANK_TILE)[None, :], (token >= 0) & (output[None, :] < end)
    line = tl.program_id(1) * SPLITS * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    low += line * RANKS + part * RANK + rank
    b += ((slot - 1) * outputs + output[:, None]) * RANK + rank
    y += token * y_stride + output[None, :]
    used, stored = (token >= 0) & (slot > 0), (output[:, None] < end) & (slot > 0)
    total, up = (
        tl.zeros([HEIGHT, OUTPUT_TILE], tl.float32),
        tl.zeros([HEIGHT, OUTPUT_TILE], tl.float32),
    )
    bias += (slot - 1) * outputs + output[None, :]
    has_bias = (output[None, :] < end) & (slot > 0)
    shift = tl.load(bias, has_bias, 0.0).to(tl.float32)
    if gated is not None:
        up_shift = tl.load(bias + FIRST, has_bias, 0.0).to(tl.float32)
    for base in range(0, RANK, RANK_TILE):
        factor = tl.load(b + base, stored, 0.0)
        if gated is not None:
            up_factor = tl.load(b + FIRST * RANK + base, stored, 0.0)
        await_previous(OVERLAP)
        if base == 0:
            total = tl.load(y, inside, 0.0).to(tl.float32) + shift
            if gated is not None:
                up = tl.load(y + FIRST, inside, 0.0).to(tl.float32) + up_shift
        total = _update(total, low + base, used, factor, SPLITS, HEIGHT * RANKS)
        if gated is not None:
            up = _update(up, low + RANK + base, used, up_factor, SPLITS, HEIGHT * RANKS)
    if gated is None:
        tl.store(y, total, inside)
    else:
        tl.store(gated + token * FIRST + output[None, :], total * tl.sigmoid(total) * up, inside)


def add_adapters(y: Tensor, x: Tensor, stack: Stack, tiles: Tensor, gated: bool) -> Tensor:
    (_, ranks, inputs), rank, height = stack.a.shape, stack.b.shape[2], tiles.shape[1] - 1
    tuning = TUNINGS[height]
    if has_little_shared_memory(x.device):
        tuning = tuning._replace(ranks=16)
    # A loop that waits must not be pipelined, or its loads could be moved ahead of the wait.
    options = {**overlap(x), "num_stages": 1} if height == SHORT else {"OVERLAP": False}

    input_tile = tuning.input_bytes // x.element_size()
    share = ceil(inputs / (tuning.splits * input_tile)) * input_tile
    splits, rank_tile = ceil(inputs / share), min(1 << (ranks - 1).bit_length(), tuning.ranks)
    low = x.new_empty(len(tiles), splits, height, ranks, dtype=torch.float32)
    _shrink[(splits * ceil(ranks / rank_tile), len(tiles))](
        *(x, x.stride(0), stack.a, tiles, low),
        *(inputs, ranks, splits, share, height, input_tile, rank_tile),
        **options,
    )

    out = y.new_empty(len(y), stack.widths[0]) if gated else None
    across = sum(ceil(width / tuning.outputs) for width in stack.widths[: 1 if gated else 4])
    _expand[(across, len(tiles))](
        *(low, stack.b, stack.bias, tiles, y, y.stride(0), out, *(*stack.widths, 0, 0, 0)[:4]),
        *(rank, ranks, splits, height, tuning.outputs, min(rank, tuning.ranks)),
        num_warps=tuning.warps,
        **options | {"num_stages": 1},
    )
    return y if out is None else out
