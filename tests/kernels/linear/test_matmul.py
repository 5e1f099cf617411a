"""Products against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.support import DEVICE, DTYPES, assert_close, randn

SIXTEEN_BITS = pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
ON_HOPPER_OR_CPU = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() != (9, 0),
    reason="the tiles need Hopper's shared memory",
)


def operands(rows, outputs, inputs, dtype):
    """x, weight, bias, their exact product without the bias, and that gated."""
    x, bias = randn(rows, inputs, dtype=dtype), randn(outputs, dtype=dtype)
    weight = randn(outputs, inputs, dtype=dtype) / inputs**0.5
    exact = x.double() @ weight.double().T
    gate, up = exact.chunk(2, dim=1)
    return x, weight, bias, exact, F.silu(gate) * up


def check(kernels, *shape):
    x, weight, bias, exact, gated = operands(*shape)
    packed = kernels.pack_weight(weight)
    assert_close(kernels.linear(x, packed, None), exact)
    assert_close(kernels.linear(x, packed, bias), exact + bias)
    assert_close(kernels.gated_linear(x, packed), gated)


@pytest.mark.parametrize("rows", [1, 5, 80])
def test_small_products(kernels, dtype, rows):
    check(kernels, rows, 100, 72, dtype)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("rows", [1, 17, 64, 80, 200, 2500])
@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
def test_products_of_a_real_size(triton_twins, rows, shape):
    check(triton_twins, rows, *shape, torch.bfloat16)


@SIXTEEN_BITS
@ON_HOPPER_OR_CPU
@pytest.mark.usefixtures("triton_twins")
def test_every_tile_for_few_rows(dtype):
    from baton.kernels.linear.few_rows_triton import multiply_few
    from baton.kernels.linear.matmul_triton import TILES
    from baton.kernels.linear.w8a8_triton import Operands

    for tile in {tile for tiles in TILES.values() for tile in tiles}:
        x, weight, bias, exact, gated = operands(tile.rows - 3, 176, 768, dtype)
        x[0] = torch.nan  # as a padding row may be
        assert_close(
            multiply_few(Operands.of(x, weight), bias, False, tile)[1:], (exact + bias)[1:]
        )
        assert_close(multiply_few(Operands.of(x, weight), None, True, tile)[1:], gated[1:])


@SIXTEEN_BITS
@ON_HOPPER_OR_CPU
@pytest.mark.usefixtures("triton_twins")
@pytest.mark.parametrize("rows", [1, 2200])
def test_the_gated_product_for_many_rows(dtype, rows):
    from baton.kernels.linear.many_rows_triton import multiply_many
    from baton.kernels.linear.matmul_triton import GATED_TILE
    from baton.kernels.linear.w8a8_triton import Operands

    x, weight, _, _, gated = operands(rows, 272, 136, dtype)
    assert_close(multiply_many(Operands.of(x, weight), None, True, GATED_TILE, 5), gated)
