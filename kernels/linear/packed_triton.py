"""Products with a quantised matrix, which is unpacked in registers and never written out."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.elementwise.activation_triton import gate_halves
from baton.kernels.linear.few_rows_triton import weight_rows
from baton.kernels.linear.packed import MOST_SPLIT_TILES, Packed
from baton.kernels.linear.unpack_triton import BLOCK, multiply_tiles
from baton.kernels.overlap_triton import await_previous, overlap, start_next

MOST_SPLITS = tl.constexpr(8)
_LEAST_BLOCKS = 4  # in a split, or adding up the shares costs more than it saves
_GATHERED = tl.constexpr(1024)


class Tile(NamedTuple):
    rows: int
    outputs: int  # rows of the weight in one program
    stages: int
    warps: int
    splits: int  # programs that share its inputs


def choose_tile(rows: int, weight: Packed, processors: int, hopper: bool) -> Tile:
    """The tile for a product, by rule.

    Unpacking hides behind memory only with several programs on each processor. A narrow matrix has
    too few tiles for that, so its inputs are split too. Only Hopper has room for large tiles.
    """
    height, blocks = weight.shape[1], weight.words.shape[1]
    tile_rows = min(max(triton.next_power_of_2(rows), 16), 128 if hopper else 32)
    outputs = 128 if hopper and height >= 128 * processors else 64
    tiles = triton.cdiv(height, outputs) * max(triton.cdiv(rows, tile_rows), 1)
    programs = min(processors * (3 if tile_rows <= 64 else 2), MOST_SPLIT_TILES)
    splits = max(min(programs // tiles, blocks // _LEAST_BLOCKS, MOST_SPLITS.value), 1)
    return Tile(tile_rows, outputs, 4 if tile_rows <= 32 else 3, outputs // 16, splits)


@triton.jit(do_not_specialize=["rows"])
def _multiply_packed(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    shares: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLAB: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    split, splits, blocks = tl.program_id(1), tl.num_programs(1), width // BLOCK
    first, last = blocks * split // splits, blocks * (split + 1) // splits
    line, row = tl.arange(0, OUTPUTS), tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    lines, live = weight_rows(line, outputs, OUTPUTS, GATED).to(tl.int32), row < rows
    height = outputs * (2 if GATED else 1)
    await_previous(OVERLAP)
    total = multiply_tiles(
        x + row * width, live, words, scales, lines, height, first, last, SLAB, KIND
    )
    start_next(OVERLAP)

    if splits > 1:
        # The last to arrive adds up the shares, always in one order, so that the bits never vary.
        tile, tiles = tl.program_id(0), tl.num_programs(0)
        mine = shares + (row[:, None] * tiles + tile) * splits * OUTPUTS + line
        tl.store(mine + split * OUTPUTS, total, live[:, None])
        tl.debug_barrier()
        counter = arrivals + tile * tl.num_programs(2) + tl.program_id(2)
        if tl.atomic_add(counter, 1) < splits - 1:
            return
        tl.store(counter, 0)
        total = tl.zeros_like(total)
        for each in tl.static_range(MOST_SPLITS):
            wanted = live[:, None] & (each < splits)
            total += tl.load(mine + each * OUTPUTS, wanted, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + lines)
    if GATED:
        total = gate_halves(total)
    output = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])
    tl.store(out + row[:, None] * outputs + output, total, live[:, None] & (output < outputs))


def multiply_packed(
    x: Tensor, weight: Packed, bias: Tensor | None, gated: bool, tile: Tile
) -> Tensor:
    """Multiplies by a packed matrix. The columns of `x` have been through `in_order`."""
    rows, height = len(x), weight.shape[1]
    out = x.new_empty(rows, height // 2 if gated else height)
    tiles = triton.cdiv(height, tile.outputs)
    size = rows * tiles * tile.splits * tile.outputs if tile.splits > 1 else 1
    _multiply_packed[(tiles, tile.splits, triton.cdiv(rows, tile.rows))](
        *(x, weight.words, weight.scales, bias, out, x.new_empty(size, dtype=torch.float32)),
        *(weight.arrivals, rows, out.shape[1], weight.width),
        *(tile.rows, tile.outputs, weight.slab, weight.kind, gated),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x),
    )
    return out


@triton.jit
def _gather_columns(
    x: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _GATHERED + tl.arange(0, _GATHERED)
    start_next(OVERLAP)
    source = tl.load(order + column, column < width, 0)
    await_previous(OVERLAP)
    tl.store(out + row * width + column, tl.load(x + row * inputs + source), column < width)


def in_order(x: Tensor, weight: Packed) -> Tensor:
    """Gathers the columns of `x` in the order in which `weight` stores its own."""
    x = x.contiguous()
    if weight.order is None:
        return x
    x, out = weight.with_zero_column(x), x.new_empty(len(x), weight.width)
    _gather_columns[(len(x), triton.cdiv(weight.width, _GATHERED.value))](
        x, weight.order, out, x.shape[1], weight.width, **overlap(x)
    )
    return out
