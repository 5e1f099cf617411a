"""Products with many rows on Hopper, through tensor descriptors.

If gated, the gate and the up projection never travel to memory.
"""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from baton.kernels.linear.w8a8_triton import Operands, block_scales, empty_total, in_units
from baton.kernels.overlap_triton import await_previous, overlap, start_next

# Tiles go down this many row tiles before they move across, so that L2 holds what they share.
BAND = tl.constexpr(16)


class Tile(NamedTuple):
    rows: int
    outputs: int  # rows of the weight, which are two halves
    inputs: int
    stages: int
    warps: int


def quickest(tiles: Mapping[Tile, float], rows: int, outputs: int, processors: int) -> Tile:
    """The tile whose waves end first, given the time of one wave of each."""

    def time(tile: Tile) -> float:
        count = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
        return float(triton.cdiv(count, processors) * tiles[tile])

    return min(tiles, key=time)


@triton.jit(do_not_specialize=["rows"])
def _multiply_many(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    half: tl.tensor,
    inputs: tl.tensor,
    BLOCK_SCALED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program takes many tiles, and loads the next one's operands while it stores a result.

    The weight is `[2, half, inputs]`, and a tile takes the same rows of both halves. `out` is
    `[rows, half]` if they are a gate and an up projection, and else `[rows, 2, half]`.
    """
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[1]
    INPUTS: tl.constexpr = weight.block_shape[2]
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(half, COLUMNS)
    await_previous(OVERLAP)
    for tile in tl.range(
        tl.program_id(0), down * across, tl.num_programs(0), flatten=not BLOCK_SCALED
    ):
        top = tile // (across * BAND) * BAND
        index = tile - top * across
        height = tl.minimum(down - top, BAND)
        row, output = (top + index % height) * ROWS, index // height * COLUMNS
        total = empty_total(ROWS, 2 * COLUMNS, x.dtype)
        if BLOCK_SCALED:
            scales = weight_scales + output
            units, coming = (1.0, 1.0), block_scales(scales, half)
        for base in range(0, inputs, INPUTS):
            if BLOCK_SCALED:  # scales are loaded a turn early
                total, units = in_units(total, units, coming)
                scales += tl.where(base + INPUTS < inputs, 2 * half, 0)
                coming = block_scales(scales, half)
            values = x.load([row, base])
            weights = weight.load([0, output, base]).reshape(2 * COLUMNS, INPUTS)
            total = tl.dot(values, weights.T, total, out_dtype=total.dtype)
        if BLOCK_SCALED:
            total, units = in_units(total, units, (1.0, 1.0))

        first, second = total.to(tl.float32).reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        column = tl.minimum(output + tl.arange(0, COLUMNS), half - 1)[None, :]
        if x_scales is not None:
            scale = tl.load(x_scales + tl.minimum(row + tl.arange(0, ROWS), rows - 1))[:, None]
            first, second = first * scale, second * scale
            if not BLOCK_SCALED:
                first *= tl.load(weight_scales + column)
                second *= tl.load(weight_scales + half + column)
        if bias is not None:
            first, second = first + tl.load(bias + column), second + tl.load(bias + half + column)
        if len(out.block_shape) == 2:
            out.store([row, output], (first * tl.sigmoid(first) * second).to(out.dtype))
        else:
            out.store([row, 0, output], first.to(out.dtype).reshape(ROWS, 1, COLUMNS))
            out.store([row, 1, output], second.to(out.dtype).reshape(ROWS, 1, COLUMNS))
    start_next(OVERLAP)


def multiply_many(
    operands: Operands, bias: Tensor | None, gated: bool, tile: Tile, processors: int
) -> Tensor:
    """Multiplies any number of rows. Inputs and outputs must be multiples of 16."""
    x, weight, out = operands.x, operands.weight, operands.empty_result(gated)
    (rows, inputs), half, columns = x.shape, len(weight) // 2, tile.outputs // 2
    target = (out, [tile.rows, columns])
    if not gated:
        target = (out.view(rows, 2, half), [tile.rows, 1, columns])
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(half, columns)
    # Block scaling leaves the tensor cores idle by turns, so several programs share a processor.
    _multiply_many[(tiles if operands.is_block_scaled else min(tiles, processors),)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.inputs]),
        TensorDescriptor.from_tensor(weight.view(2, half, inputs), [2, columns, tile.inputs]),
        TensorDescriptor.from_tensor(*target),
        *(operands.x_scales, operands.weight_scales, bias, rows, half, inputs),
        operands.is_block_scaled,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x),
    )
    return out
