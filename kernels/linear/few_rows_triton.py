"""Products with so few rows that reading the weights is all that they cost."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.elementwise.activation_triton import gate_halves
from baton.kernels.linear.w8a8_triton import GROUP, Operands, empty_total
from baton.kernels.overlap_triton import await_previous, overlap, start_next

# Memory idles while the small kernels before a product run, so the product calls some weights into
# L2 before it waits. Taking them from one row in four keeps memory busy while they are used.
AHEAD_BYTES, AHEAD_ONE_IN = 6 * 2**20, tl.constexpr(4)


class Tile(NamedTuple):
    rows: int
    outputs: int  # rows of the weight in one program, at least 32
    inputs: int  # of one part
    stages: int
    warps: int = 4
    parts: int = 1  # that one turn of the loop multiplies side by side


@triton.jit
def weight_rows(
    line: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """This program's rows of the weight. If gated, its gates and then their up projections."""
    width: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    output = tl.minimum(tl.program_id(0) * width + line % width, outputs - 1)
    return (output + line // width * outputs).to(tl.int64)


@triton.jit(do_not_specialize=["rows", "ahead"])
def _multiply_few(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ahead: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_SCALED: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP and ahead > 0:
        # One piece a thread, since spare threads would repeat another's request.
        piece = tl.arange(0, 128)
        pieces: tl.constexpr = 128 * AHEAD_ONE_IN // OUTPUTS
        size = ahead // pieces
        start = weight_rows(piece // pieces, outputs, OUTPUTS, GATED) * inputs
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2;",
            "=r,l,r",
            [weight + start + piece % pieces * size, size * weight.dtype.element_ty.itemsize],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
    # Hopper's fast product wants 64 lines on its left. Fewer rows of the weight get there by being
    # cut into parts, a line each. Every part then meets every part of x, and the matches are kept.
    x_line, line = tl.arange(0, PARTS * ROWS)[:, None], tl.arange(0, PARTS * OUTPUTS)[:, None]
    column = tl.arange(0, INPUTS)[None, :]
    x += x_line % ROWS * inputs + x_line // ROWS * INPUTS + column
    lines = weight_rows(line % OUTPUTS, outputs, OUTPUTS, GATED)
    weight += lines * inputs + line // OUTPUTS * INPUTS + column
    own = weight_rows(tl.arange(0, OUTPUTS)[None, :], outputs, OUTPUTS, GATED)
    if weight_scales is not None and not BLOCK_SCALED:
        scale = tl.load(weight_scales + own)
    await_previous(OVERLAP)

    flipped: tl.constexpr = PARTS * OUTPUTS >= 64
    shape: tl.constexpr = (PARTS * OUTPUTS, PARTS * ROWS) if flipped else (ROWS, OUTPUTS)
    total = empty_total(shape[0], shape[1], x.dtype.element_ty)
    row = tl.arange(0, ROWS)[:, None]
    if x_scales is not None:
        x_scale = tl.load(x_scales + row, row < rows, 0.0)
    # Only a loop that is told its stages loads the scales ahead too.
    for base in tl.range(0, inputs, PARTS * INPUTS, num_stages=STAGES if BLOCK_SCALED else None):
        weights, values = tl.load(weight + base), tl.load(x + base, x_line % ROWS < rows, 0.0)
        left, right = (weights, values.T) if flipped else (values, weights.T)
        if BLOCK_SCALED:  # a part is one group
            group = base // GROUP + line // OUTPUTS
            scales = tl.load(weight_scales + group * (outputs * (2 if GATED else 1)) + lines)
            total += tl.dot(left, right) * (scales if flipped else scales.T)
        else:
            total = tl.dot(left, right, total, out_dtype=total.dtype)
    # Not sooner, or this kernel's stream would push the next one's weights out of L2 again.
    start_next(OVERLAP)

    total = total.to(tl.float32)
    if flipped:
        total = total.T
    if PARTS > 1:
        total = tl.where(x_line // ROWS == line.T // OUTPUTS, total, 0.0)
        total = tl.sum(tl.sum(total.reshape(PARTS, ROWS, PARTS, OUTPUTS), 0), 1)
    if x_scales is not None:
        total *= x_scale if BLOCK_SCALED else x_scale * scale
    if bias is not None:
        total += tl.load(bias + own)
    if GATED:
        total = gate_halves(total)
    output = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(out + row * outputs + output, total, (row < rows) & (output < outputs))


def multiply_few(operands: Operands, bias: Tensor | None, gated: bool, tile: Tile) -> Tensor:
    """Multiplies at most `tile.rows` rows. The inputs must fill whole tiles."""
    x, weight, out = operands.x, operands.weight, operands.empty_result(gated)
    (rows, inputs), column_bytes = x.shape, len(weight) * weight.element_size()
    unit = 256 // weight.element_size()  # at most 16 pieces a row, each 16-byte aligned
    ahead = min(AHEAD_BYTES * AHEAD_ONE_IN.value // column_bytes, inputs) // unit * unit
    _multiply_few[(triton.cdiv(len(weight), tile.outputs),)](
        *(x, weight, operands.x_scales, operands.weight_scales, bias, out),
        *(rows, out.shape[1], inputs, ahead, tile.rows, tile.outputs, tile.inputs, tile.parts),
        *(gated, operands.is_block_scaled, tile.stages),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **overlap(x),
    )
    return out
