"""W8A8 products on Hopper: chooses the kernel and the tile for a shape, by rule."""

import functools

from torch import Tensor

from baton.kernels.linear import few_rows_triton as few
from baton.kernels.linear import many_rows_triton as many
from baton.kernels.linear.w8a8 import W8A8, Input
from baton.kernels.linear.w8a8_triton import Operands
from baton.kernels.overlap_triton import processors

# By the least outputs that they suit, widest first. Fewer outputs leave processors without a tile.
FEW_TILES = {
    12288: [few.Tile(16, 64, 256, 4), few.Tile(32, 128, 128, 4), few.Tile(64, 128, 128, 4)],
    8512: [few.Tile(16, 64, 256, 4), few.Tile(32, 64, 256, 4), few.Tile(64, 128, 128, 5, 8)],
    5120: [*(few.Tile(rows, 64, 256, 6) for rows in (16, 32, 64)), few.Tile(128, 64, 128, 8)],
    0: [few.Tile(16, 32, 256, 6, parts=2), few.Tile(32, 32, 128, 8, parts=2)],
}
FEW_BLOCK_SCALED_TILES = {
    12288: [few.Tile(16, 64, 128, 4), few.Tile(32, 64, 128, 4), few.Tile(64, 128, 128, 4, 8)],
    5120: [few.Tile(rows, 64, 128, 6) for rows in (16, 32, 64)],
    0: [*(few.Tile(rows, 32, 128, 8, parts=2) for rows in (16, 32)), few.Tile(64, 64, 128, 6)],
}
# With each, the microseconds that Hopper takes for one tile a processor, at 4,096 inputs.
MANY_TILES = {
    many.Tile(128, 256, 128, 4, 8): 22.5,
    many.Tile(128, 128, 128, 5, 4): 12.3,
    many.Tile(64, 128, 256, 4, 4): 8.0,
    many.Tile(64, 64, 256, 6, 4): 6.0,
    many.Tile(64, 32, 512, 4, 4): 5.3,
}
MANY_BLOCK_SCALED_TILES = {
    many.Tile(128, 128, 128, 3, 4): 15.0,
    many.Tile(64, 128, 128, 3, 4): 10.0,
}

_compiled: set[object] = set()


def multiply(x: Input, weight: W8A8, bias: Tensor | None, gated: bool) -> Tensor:
    operands = Operands.of(x, weight)
    count, (outputs, inputs) = processors(operands.x.device), weight.shape
    shape = (outputs, inputs, weight.is_block_scaled)

    def launch(operands: Operands, tile: few.Tile | many.Tile) -> Tensor:
        if isinstance(tile, few.Tile):
            return few.multiply_few(operands, bias, gated, tile)
        return many.multiply_many(operands, bias, gated, tile, count)

    form = (shape, weight.codes.dtype, operands.dtype, bias is None, gated)
    if not operands.x.is_cpu and form not in _compiled:
        # A matrix's first product is at start-up, so no request waits for a compiler.
        _compiled.add(form)
        few_tiles, many_tiles = _tiles(*shape)
        tiles: list[few.Tile | many.Tile] = [*few_tiles, *many_tiles]
        for each in tiles:
            launch(operands._replace(x=operands.x[:1]), each)
    return launch(operands, _choose_tile(len(operands.x), *shape, count))


def _tiles(
    outputs: int, inputs: int, block_scaled: bool
) -> tuple[list[few.Tile], dict[many.Tile, float]]:
    """The tiles that a matrix may be multiplied with."""
    by_outputs = FEW_BLOCK_SCALED_TILES if block_scaled else FEW_TILES
    suited = next(tiles for least, tiles in by_outputs.items() if outputs >= least)
    fitting = [tile for tile in suited if inputs % (tile.inputs * tile.parts) == 0]
    return fitting, MANY_BLOCK_SCALED_TILES if block_scaled else MANY_TILES


@functools.lru_cache(4096)
def _choose_tile(
    rows: int, outputs: int, inputs: int, block_scaled: bool, processors: int
) -> few.Tile | many.Tile:
    """The smallest tile for few rows that holds them, or else the one whose waves end first."""
    few_tiles, many_tiles = _tiles(outputs, inputs, block_scaled)
    fitting = next((tile for tile in few_tiles if rows <= tile.rows), None)
    return fitting or many.quickest(many_tiles, rows, outputs, processors)
