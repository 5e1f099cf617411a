"""Products with matrices in GGUF's types, against float64."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.experts.moe import Experts, mix_experts
from baton.kernels.experts.routing import Router
from baton.kernels.linear.affine import widened
from baton.kernels.linear.packed import pack_weight
from baton.kernels.linear.quantized import dense, stack
from baton.models.quantization.ggml_types import TYPES
from tests.kernels.linear.test_quantized import ON_GPU, check, check_with_rounded_scales
from tests.kernels.support import DEVICE, DTYPES, assert_close, randn
from tests.support.ggml import random_matrix

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES[1:], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, of NaNs
]


def matrix_of(names, outputs, inputs, dtype, seed=0):
    """Rows of each of the types `names`, in one matrix."""
    parts = [random_matrix(name, outputs, inputs, dtype, DEVICE, seed) for name in names.split()]
    return stack(widened(parts))


@pytest.mark.parametrize("names", ["Q4_K", "Q5_K", "Q6_K", "Q4_K Q8_0"])
def test_every_code_is_unpacked_exactly(triton_twins, names, dtype):
    from baton.kernels.linear.unpack_triton import expand

    matrix = matrix_of(names, 8, 512, dtype)
    # Small integers, which 16 bits hold without rounding.
    scales = torch.randint_like(matrix.scales, 2) * 2 - 1
    matrix = replace(matrix, scales=scales, offsets=torch.randint_like(scales, -9, 9))
    assert torch.equal(expand(triton_twins.pack_weight(matrix), dtype), dense(matrix))


@pytest.mark.parametrize("names", ["Q4_0", "Q5_0", "Q2_K", "Q4_K Q6_K", "Q5_K Q8_0"])
def test_a_slice_that_cuts_through_groups(triton_twins, names, dtype):
    check(triton_twins, matrix_of(names, 20, 256, dtype).part(slice(None), slice(41, 200)), 2)


@pytest.mark.parametrize("names", ["Q4_K Q6_K", "Q4_0 Q4_1", "Q3_K Q5_0", "IQ4_XS Q5_K"])
def test_widening_changes_no_weight(names, dtype):
    parts = [dense(matrix_of(name, 4, 256, dtype)) for name in names.split()]
    assert torch.equal(dense(matrix_of(names, 4, 256, dtype)), torch.cat(parts))


def test_the_size_in_memory_is_the_one_that_plans_count_on(dtype):
    for name, bits in TYPES.items():
        if 4.25 < bits < 16:
            packed = pack_weight(matrix_of(name, 1, 1024, dtype))
            assert (packed.words.nbytes + packed.scales.nbytes, packed.order) == (128 * bits, None)


def test_experts(triton_twins, dtype):
    """A rank holds three of five, and a slice of each that fills no block."""
    ups = [matrix_of("Q5_K", 64, 256, dtype, seed) for seed in range(3)]
    downs = [matrix_of("Q6_K", 256, 256, dtype, seed) for seed in range(3)]
    weights = ups, [each.part(slice(None), slice(32, 64)) for each in downs]
    x = randn(2, 256, dtype=dtype)
    logits = (torch.rand(2, 5, device=DEVICE).argsort() / 4).to(dtype)  # no ties
    logits[:, 2] = 2
    plain = (torch.stack([dense(each).float() for each in matrices]) for matrices in weights)
    exact = mix_experts(x.float(), logits, Experts(*plain, 1, Router(2, True)))
    experts = Experts(*map(triton_twins.pack_experts, weights), 1, Router(2, True))
    assert_close(triton_twins.mix_experts(x, logits, experts), exact)


@ON_GPU
@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "Q8_0"])
@pytest.mark.parametrize("shape", [(6144, 4096), (28672, 4096), (4096, 14336)])
def test_products_of_a_real_size(triton_twins, name, shape, dtype):
    check_with_rounded_scales(triton_twins, matrix_of(name, *shape, dtype), (1, 63, 200, 2500))
