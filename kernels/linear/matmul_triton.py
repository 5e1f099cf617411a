"""The Triton twin of `matmul`: our own products where they beat cuBLAS on an H100, else cuBLAS."""

import torch.nn.functional as F
from torch import Tensor

from baton.kernels.elementwise.activation_triton import activate
from baton.kernels.linear import many_rows_triton as many
from baton.kernels.linear import w8a8_tiles
from baton.kernels.linear.cublas import load_kernels
from baton.kernels.linear.few_rows_triton import Tile, multiply_few
from baton.kernels.linear.packed import Packed, Weight
from baton.kernels.linear.packed_triton import choose_tile, in_order, multiply_packed
from baton.kernels.linear.unpack_triton import expand
from baton.kernels.linear.w8a8 import W8A8, Input
from baton.kernels.linear.w8a8_triton import Operands
from baton.kernels.overlap_triton import is_hopper, processors

# By the least outputs that they suit, widest first. Fewer outputs leave processors without a tile.
TILES = {
    12288: [
        Tile(16, 64, 128, 4),
        Tile(32, 64, 128, 4),
        Tile(64, 64, 128, 3),
        Tile(128, 128, 64, 5, 8),
    ],
    5120: [Tile(16, 64, 128, 5), Tile(32, 64, 128, 8), Tile(64, 64, 64, 8)],
    3072: [Tile(16, 32, 128, 7, parts=2), Tile(32, 32, 128, 6, parts=2), Tile(64, 32, 256, 4)],
}
GATED_TILE = many.Tile(128, 256, 64, 4, 8)
_MANY_ROWS = 1024
_TWO_FULL_TILES = range(225, 257)  # a full batch of decodes, where `multiply_many` wins too
# With more, it pays to write a quantised matrix out in 16 bits for one product.
_MOST_FUSED_ROWS = 512


def linear(x: Input, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, W8A8):
        return w8a8_tiles.multiply(x, weight, bias, False)
    assert isinstance(x, Tensor)
    if isinstance(weight, Packed):
        return _quantized(x, weight, bias, False)
    assert isinstance(weight, Tensor)
    load_kernels(x, weight, bias, len(x))
    if tile := _tile(x, weight):
        return multiply_few(Operands.of(x, weight), bias, False, tile)
    return F.linear(x, weight, bias)


def gated_linear(x: Input, weight: Weight) -> Tensor:
    if isinstance(weight, W8A8):
        return w8a8_tiles.multiply(x, weight, None, True)
    assert isinstance(x, Tensor)
    if isinstance(weight, Packed):
        return _quantized(x, weight, None, True)
    assert isinstance(weight, Tensor)
    is_many = (len(x) >= _MANY_ROWS or len(x) in _TWO_FULL_TILES) and _is_tuned(x, weight)
    load_kernels(x, weight, None, min(len(x), _MANY_ROWS) if is_many else len(x))
    if tile := _tile(x, weight):
        return multiply_few(Operands.of(x, weight), None, True, tile)
    if is_many:
        return many.multiply_many(
            Operands.of(x, weight), None, True, GATED_TILE, processors(x.device)
        )
    return activate(F.linear(x, weight))


def _quantized(x: Tensor, weight: Packed, bias: Tensor | None, gated: bool) -> Tensor:
    x = in_order(x, weight)
    if len(x) > _MOST_FUSED_ROWS:
        expanded = expand(weight, x.dtype)
        return gated_linear(x, expanded) if gated else linear(x, expanded, bias)
    tile = choose_tile(len(x), weight, processors(x.device), is_hopper(x.device))
    return multiply_packed(x, weight, bias, gated, tile)


def _is_tuned(x: Tensor, weight: Tensor) -> bool:
    is_aligned = len(weight) % 16 == 0 and x.shape[1] % 256 == 0
    is_dense = x.is_contiguous() and weight.is_contiguous()
    return is_hopper(x.device) and x.element_size() == 2 and is_aligned and is_dense


def _tile(x: Tensor, weight: Tensor) -> Tile | None:
    tiles = next((tiles for least, tiles in TILES.items() if len(weight) >= least), [])
    tile = next((tile for tile in tiles if len(x) <= tile.rows), None)
    return tile if tile and _is_tuned(x, weight) else None
