"""Products that add up a row's inputs from first to last, in one accumulator.

Tensor cores take 16 inputs at a time whatever the tile, so the tile may follow the number of rows.
What is ruled out is cuBLAS, and any tile with `parts`: both split the inputs when rows are few.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.elementwise.activation_triton import activate
from baton.kernels.linear import many_rows_triton as many
from baton.kernels.linear import matmul_triton
from baton.kernels.linear.few_rows_triton import Tile, multiply_few
from baton.kernels.linear.packed import Weight
from baton.kernels.linear.w8a8 import Input
from baton.kernels.linear.w8a8_triton import Operands
from baton.kernels.overlap_triton import await_previous, is_hopper, overlap, processors, start_next

# By the least outputs that they suit. Each has 64 lines on one side, and so uses `wgmma`.
FEW_TILES = {
    least: [tile for tile in tiles if tile.parts == 1]
    for least, tiles in (matmul_triton.TILES | {1024: matmul_triton.TILES[3072]}).items()
}
# Each with its time beside the largest one's. Those are guesses, and have not been measured.
MANY_TILES = {
    matmul_triton.GATED_TILE: 1.0,
    many.Tile(128, 128, 64, 5, 8): 0.6,
    many.Tile(64, 128, 128, 4, 4): 0.4,
    many.Tile(64, 64, 128, 5, 4): 0.3,
}
_NARROW = 512  # outputs, as of a router


@triton.jit(do_not_specialize=["rows"])
def _multiply_any(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + SIDE - 1) // SIDE
    row = (tl.program_id(0) // across * SIDE + tl.arange(0, SIDE)).to(tl.int64)[:, None]
    output = (tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)).to(tl.int64)[:, None]
    start_next(OVERLAP)
    await_previous(OVERLAP)
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for base in range(0, DEPTH, INPUTS):
        column = base + tl.arange(0, INPUTS)[None, :]
        values = tl.load(x + row * DEPTH + column, (row < rows) & (column < DEPTH), 0.0)
        weights = tl.load(
            weight + output * DEPTH + column, (output < WIDTH) & (column < DEPTH), 0.0
        )
        # A tensor core truncates its sums, which over a long row shows in a float32 result. The
        # compiler would fold a plain addition back into the product.
        total = tl.fma(tl.dot(values.to(weights.dtype), weights.T, None, "ieee"), 1.0, total)
    if bias is not None:
        total += tl.load(bias + output.T, output.T < WIDTH, 0.0)
    tl.store(out + row * WIDTH + output.T, total, (row < rows) & (output.T < WIDTH))


def multiply_any(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A product for any shape, type and card, with one tile for all numbers of rows."""
    (width, depth), out = weight.shape, x.new_empty(len(x), len(weight), dtype=dtype)
    side, input_bytes = (32, 256) if width <= _NARROW else (64, 128)
    _multiply_any[(triton.cdiv(len(x), side) * triton.cdiv(width, side),)](
        *(x.contiguous(), weight.contiguous(), bias, out, len(x)),
        *(width, depth, side, input_bytes // weight.element_size()),
        num_stages=4,
        **overlap(x),
    )
    return out


def multiply_tuned(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    """A product tuned for 16-bit types on Hopper.

    The inputs must be a multiple of 64, and the outputs of 16.
    """
    operands, cores = Operands.of(x, weight), processors(x.device)
    tiles = next(tiles for least, tiles in FEW_TILES.items() if len(weight) >= least)
    few: Tile | None = next((tile for tile in tiles if len(x) <= tile.rows), None)
    if few and x.shape[1] % few.inputs == 0:
        return multiply_few(operands, bias, gated, few)
    tile = many.quickest(MANY_TILES, len(x), len(weight), cores)
    return many.multiply_many(operands, bias, gated, tile, cores)


def linear(x: Input, weight: Weight, bias: Tensor | None) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):  # a quantised draft's
        return matmul_triton.linear(x, weight, bias)
    if _is_tuned(x, weight):
        return multiply_tuned(x.contiguous(), weight, bias, False)
    return multiply_any(x, weight, bias, x.dtype)


def gated_linear(x: Input, weight: Weight) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return matmul_triton.gated_linear(x, weight)
    if _is_tuned(x, weight):
        return multiply_tuned(x.contiguous(), weight, None, True)
    return activate(multiply_any(x, weight, None, x.dtype))


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    return multiply_any(x, weight, None, torch.float32)


def _is_tuned(x: Tensor, weight: Tensor) -> bool:
    """True if `multiply_tuned` can take this product.

    That must not depend on the rows: the two kernels round a gated product at different points.
    """
    outputs, inputs = weight.shape
    fits = outputs >= min(FEW_TILES) and outputs % 16 == inputs % 64 == 0
    return fits and is_hopper(x.device) and x.element_size() == 2 and weight.is_contiguous()
