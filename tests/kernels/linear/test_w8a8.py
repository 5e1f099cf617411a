"""W8A8 products against float64, on the same codes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.elementwise import norm
from baton.kernels.experts import moe
from baton.kernels.experts.routing import Router
from baton.kernels.linear import w8a8
from baton.kernels.linear.packed import Packed, pack_weight
from baton.kernels.linear.quantized import Quantized, dense
from tests.kernels.support import DEVICE, assert_close, randn

ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float16
FP8 = torch.float8_e4m3fn
KINDS = pytest.mark.parametrize("kind", [FP8, torch.int8], ids=str)
FORMS = pytest.mark.parametrize(
    ("kind", "group"), [(FP8, 0), (FP8, 128), (torch.int8, 0)], ids=["fp8", "fp8-block", "int8"]
)
pytestmark = [
    pytest.mark.skipif(
        ON_GPU and torch.cuda.get_device_capability() != (9, 0), reason="W8A8 needs Hopper"
    ),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, of NaNs
]


def random_matrix(kind, group, outputs, inputs):
    groups = torch.arange(inputs, device=DEVICE) // (group or inputs)
    codes = (randn(outputs, inputs) * 40).clamp(-127, 127).to(kind)
    scales = (torch.rand(outputs, int(groups[-1]) + 1, device=DEVICE) + 0.5) / 40 / inputs**0.5
    if group:
        scales = scales[:: w8a8.RUN].repeat_interleave(w8a8.RUN, dim=0)[:outputs]
    return Quantized(codes, scales, torch.zeros_like(scales), groups, torch.float32, True)


def dequantized(x):
    return x.codes.double() * x.scales[:, None]


def distance(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


def assert_rounded_well(quantized, x):
    """No value is further from its code than half a step."""
    x, peak = x.double(), x.double().abs().amax(1, keepdim=True)
    half_step = peak / 254 if quantized.codes.dtype == torch.int8 else x.abs() / 16 + peak / 2**17
    assert ((dequantized(quantized) - x).abs() <= half_step * 1.001).all()


@KINDS
def test_activations_are_rounded_to_the_nearest_code(triton_twins, kind):
    from baton.kernels.linear.w8a8_triton import quantize_input

    x = randn(7, 272, dtype=DTYPE) * torch.logspace(-3, 3, 7, device=DEVICE, dtype=DTYPE)[:, None]
    x[3] = 0
    ours, twin = quantize_input(x, kind), w8a8.quantize_input(x, kind)
    torch.testing.assert_close(ours.scales, twin.scales)
    assert_rounded_well(ours, x)
    assert distance(dequantized(twin), x.double()) < (0.04 if kind == FP8 else 0.01)
    if ON_GPU and kind == FP8:
        assert torch.equal(ours.codes.view(torch.uint8), twin.codes.view(torch.uint8))


@KINDS
def test_the_norm_quantises_what_it_would_have_written(kernels, kind):
    x, residual, gain = (randn(*shape, dtype=DTYPE) for shape in ((3, 272), (3, 272), (272,)))
    quantized, total = kernels.add_norm_quantize(x, residual, gain, None, 1e-5, kind)
    normed, expected_total = kernels.add_norm(x, residual, gain, None, 1e-5)
    assert_close(normed, norm.add_norm(x, residual, gain, None, 1e-5)[0])
    assert_rounded_well(quantized, normed)
    assert torch.equal(total, expected_total)


def test_a_rank_rounds_its_share_of_fp8_inputs_as_a_single_rank_does():
    x = torch.rand(5, 256, device=DEVICE) + 0.1
    x[:, 0] = 37.0  # only the first rank sees the largest
    shares = [dequantized(w8a8.quantize_input(share, FP8)) for share in x.chunk(2, dim=1)]
    assert torch.equal(torch.cat(shares, dim=1), dequantized(w8a8.quantize_input(x, FP8)))


def check(multiply, matrix, rows):
    (outputs, inputs), kind = matrix.codes.shape, matrix.codes.dtype
    x, bias = w8a8.quantize_input(randn(rows, inputs, dtype=DTYPE), kind), randn(outputs).to(DTYPE)
    exact = (dequantized(x) @ dense(matrix).double().T)[1:]
    gate, up = exact.chunk(2, dim=1)
    x.scales[0] = torch.nan  # as a padding row may be
    weight = w8a8.for_hopper(w8a8.as_w8a8(matrix))
    # Hopper adds up FP8 products in fewer bits than float32 has.
    limit = 0.01 if ON_GPU else 0.001
    assert distance(multiply(x, weight, bias, False)[1:], exact + bias) < limit
    assert distance(multiply(x, weight, None, True)[1:], F.silu(gate) * up) < limit


def through(kernels):
    return lambda x, weight, bias, gated: (
        kernels.gated_linear(x, weight) if gated else kernels.linear(x, weight, bias)
    )


@FORMS
@pytest.mark.parametrize("rows", [3, 70])
def test_small_products(kernels, kind, group, rows):
    check(through(kernels), random_matrix(kind, group, 256 if group else 80, 512), rows)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-9, 1e3])
def test_a_block_may_have_a_scale_far_from_its_neighbours(kernels, scale):
    matrix = random_matrix(FP8, 128, 128, 512)
    matrix.scales[:64, 1] *= scale
    matrix.scales[:] /= max(scale, 1)
    check(through(kernels), matrix, 70)


def test_inputs_that_fill_no_tile(kernels):
    check(through(kernels), random_matrix(FP8, 0, 48, 144), 3)


@FORMS
@pytest.mark.slow
def test_every_tile(triton_twins, kind, group):
    from baton.kernels.linear import w8a8_tiles as tiles
    from baton.kernels.linear.few_rows_triton import multiply_few
    from baton.kernels.linear.many_rows_triton import multiply_many
    from baton.kernels.linear.w8a8_triton import Operands

    matrix = random_matrix(kind, group, 384 if group else 272, 1024)
    few = tiles.FEW_BLOCK_SCALED_TILES if group else tiles.FEW_TILES
    for tile in {tile for each in few.values() for tile in each}:
        check(
            lambda x, w, *a, t=tile: multiply_few(Operands.of(x, w), *a, t), matrix, tile.rows - 3
        )
    for tile in tiles.MANY_BLOCK_SCALED_TILES if group else tiles.MANY_TILES:
        check(lambda x, w, *a, t=tile: multiply_many(Operands.of(x, w), *a, t, 3), matrix, 150)


@FORMS
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("shape", [(6144, 4096), (28672, 4096), (4096, 14336)])
def test_products_of_a_real_size(triton_twins, kind, group, shape):
    matrix = random_matrix(kind, group, *shape)
    for rows in (2, 64, 200, 2500):
        check(through(triton_twins), matrix, rows)


@FORMS
@pytest.mark.parametrize("tokens", [3, 40, 200, *[2000] * ON_GPU])
def test_experts(triton_twins, kind, group, tokens):
    shapes = (512, 256), (256, 256)
    matrices = [[random_matrix(kind, group, *shape) for _ in range(3)] for shape in shapes]
    held = moe.Experts(*map(triton_twins.pack_experts, matrices), 1, Router(2, True))
    assert isinstance(held.down, w8a8.W8A8)
    x, logits = randn(tokens, 256, dtype=DTYPE), randn(tokens, 4)
    # A value near the middle of two codes may go either way, the second time that it is rounded.
    twin = moe.mix_experts(x, logits, held).double()
    assert distance(triton_twins.mix_experts(x, logits, held), twin) < 0.03


def test_other_forms_keep_16_bit_activations():
    matrix = random_matrix(torch.int8, 128, 32, 256)
    assert w8a8.as_w8a8(matrix)
    assert w8a8.as_w8a8(matrix.part(slice(None), slice(128, 256)))
    assert not w8a8.as_w8a8(replace(matrix, quantize_input=False))
    assert not w8a8.as_w8a8(replace(matrix, zeros=matrix.zeros + 1))
    assert not w8a8.as_w8a8(matrix.part(slice(None), slice(64, 192)))  # cuts through a block
    assert not w8a8.as_w8a8(matrix.part(slice(0, 24), slice(None)))


def test_a_gpu_keeps_16_bit_activations_for_blocks_that_its_tiles_would_cut():
    matrix, every = replace(random_matrix(FP8, 128, 256, 256), dtype=DTYPE), slice(None)
    assert isinstance(pack_weight(matrix), w8a8.W8A8)
    assert isinstance(pack_weight(matrix.part(slice(0, 192), every)), Packed)
    assert isinstance(pack_weight(matrix.part(slice(32, 160), every)), Packed)
    integers = replace(random_matrix(torch.int8, 128, 256, 256), dtype=DTYPE)
    assert isinstance(pack_weight(integers), Packed)
