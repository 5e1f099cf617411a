"""Experts in MXFP4 against the same weights, expanded."""

import pytest
import torch

from baton.kernels.experts import moe
from baton.kernels.experts.routing import Router
from baton.kernels.linear.mxfp4 import GROUP, Mxfp4, Mxfp4Matrix
from baton.kernels.linear.quantized import dense
from tests.kernels.support import DEVICE, DTYPES, assert_close, randn

DTYPE, ON_GPU = DTYPES[-1], DEVICE.type == "cuda"


def random_matrix(outputs, inputs, typical=2**-3):
    """Every code, and scales that differ within a row. The first row is all zeros."""
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
    scales = typical * 2.0 ** torch.randint(-6, -2, (outputs, inputs // GROUP), device=DEVICE)
    scales[0] = 0
    groups = torch.arange(inputs, device=DEVICE) // GROUP
    return Mxfp4Matrix(codes, scales, torch.zeros_like(scales), groups, DTYPE)


def check(kernels, tokens, every, top_k, hidden, inner):
    """A rank holds all experts but the first."""
    shapes, held = ((2 * inner, hidden), (hidden, inner)), every - 1
    weights = [[random_matrix(*shape) for _ in range(held)] for shape in shapes]
    biases = [randn(held, outputs, dtype=DTYPE) / 4 for outputs, _ in shapes]
    packed = map(kernels.pack_experts, weights)
    experts = moe.Experts(*packed, 1, Router(top_k, True), "silu", 7.0, *biases)
    assert isinstance(experts.down, Mxfp4)
    plain = [torch.stack([dense(each).float() for each in matrices]) for matrices in weights]
    twin = moe.Experts(*plain, *experts[2:6], *(bias.float() for bias in biases))
    for count in tokens:
        x = randn(count, hidden, dtype=DTYPE)
        logits = torch.rand(count, every, device=DEVICE).argsort() / 4  # no ties
        exact = moe.mix_experts(x.float(), logits, twin)
        assert_close(kernels.mix_experts(x, logits, experts), exact)


def test_sizes_that_fill_no_tile(triton_twins):
    check(triton_twins, [2, 30], 3, 2, 352, 96)


@pytest.mark.skipif(not ON_GPU, reason="too large for the interpreter")
def test_the_shape_of_gpt_oss(triton_twins):
    check(triton_twins, [1, 20, 70, 700], 4, 4, 2880, 2880)


@pytest.mark.parametrize("input_bytes", [256, 512])
@pytest.mark.parametrize("typical", [2.0**13, *[2.0**-40] * ON_GPU])
def test_each_weight_is_decoded_exactly(triton_twins, input_bytes, typical):
    from baton.kernels.experts.moe_triton import Tile, multiply_pairs, route

    matrix = random_matrix(40, 160, typical)
    weight, router = triton_twins.pack_experts([matrix]), Router(1, True)
    x, routing = torch.eye(160, dtype=DTYPE, device=DEVICE), route(randn(160, 1), router, 0, 1)
    tile = Tile(64, 64, input_bytes, 3, 4)
    decoded = multiply_pairs(x, moe.Experts(weight, weight, 0, router), routing, False, tile)
    assert torch.equal(decoded.T, dense(matrix))
