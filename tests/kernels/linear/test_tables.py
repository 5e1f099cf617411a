"""Products with 4-bit codes that stand for a table's entries, against float64."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.backend import cpu_kernels
from baton.kernels.cpu import compiler
from baton.kernels.experts.moe import Experts, mix_experts
from baton.kernels.experts.routing import Router
from baton.kernels.linear.packed import Packed, pack_weight
from baton.kernels.linear.quantized import dense, stack
from baton.models.quantization.rounding import round_to
from baton.models.quantization.scheme import MXFP4, NF4, NVFP4
from tests.kernels.linear.test_quantized import ON_GPU, check, check_with_rounded_scales
from tests.kernels.support import DEVICE, DTYPES, assert_close, randn

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES[1:], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, of NaNs
]
SCHEMES = {each.kind: each for each in (NF4, NF4._replace(kind="bnb_fp4"), NVFP4, MXFP4)}
KINDS = pytest.mark.parametrize("kind", SCHEMES)


def matrix_of(kind, outputs, inputs, dtype):
    return round_to(SCHEMES[kind], randn(outputs, inputs, dtype=dtype) / inputs**0.5)


@KINDS
def test_every_code_is_unpacked_exactly(triton_twins, kind, dtype):
    from baton.kernels.linear.unpack_triton import expand

    matrix = matrix_of(kind, 8, 256, dtype)
    scales = 2.0 ** torch.randint_like(matrix.scales, -3, 4)
    matrix = replace(matrix, codes=torch.randint_like(matrix.codes, 16), scales=scales)
    assert torch.equal(expand(triton_twins.pack_weight(matrix), dtype), dense(matrix))


@KINDS
def test_a_slice_that_cuts_through_groups(triton_twins, kind, dtype):
    check(triton_twins, matrix_of(kind, 20, 256, dtype).part(slice(None), slice(41, 200)), 2)


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4.25), ("nvfp4", 5), ("mxfp4", 4.5)])
def test_the_size_on_a_gpu(kind, bits, dtype):
    packed = pack_weight(matrix_of(kind, 1, 1024, dtype))
    assert (packed.words.nbytes + packed.scales.nbytes, packed.order) == (128 * bits, None)


@KINDS
@pytest.mark.skipif(DEVICE.type != "cpu" or not compiler.is_supported(), reason="needs its kernels")
def test_on_a_cpu(kind, dtype):
    """Two projections with scales of their own, as a layer's first product has them."""
    parts = [matrix_of(kind, 32, 1024, torch.float32) * factor for factor in (1, 0.3)]
    matrix, kernels = stack(parts), cpu_kernels()
    for rows in (1, 30):
        check(kernels, matrix, rows)
    check(kernels, matrix.part(slice(3, 43), slice(41, 200)), 2)
    panels = kernels.pack_weight(matrix)
    assert_close(panels.rows(torch.arange(64)), dense(matrix))
    if kind != "mxfp4":  # whose scales are no longer powers of two here
        assert panels.codes.nbytes + panels.factors.nbytes == 64 * 1024 * 4.5 / 8


@pytest.mark.parametrize("kind", ["nf4", "nvfp4", "mxfp4"])
def test_experts(triton_twins, kind, dtype):
    """A rank holds three of five, and a slice of each that cuts through groups."""
    ups = [matrix_of(kind, 80, 128, dtype) for _ in range(3)]
    downs = [matrix_of(kind, 128, 128, dtype).part(slice(None), slice(40, 80)) for _ in range(3)]
    x = randn(2, 128, dtype=dtype)
    logits = (torch.rand(2, 5, device=DEVICE).argsort() / 4).to(dtype)  # no ties
    logits[:, 2] = 2
    plain = (torch.stack([dense(each).float() for each in matrices]) for matrices in (ups, downs))
    exact = mix_experts(x.float(), logits, Experts(*plain, 1, Router(2, True)))
    experts = Experts(*map(triton_twins.pack_experts, (ups, downs)), 1, Router(2, True))
    assert isinstance(experts.down, Packed)
    assert_close(triton_twins.mix_experts(x, logits, experts), exact)


@ON_GPU
@KINDS
@pytest.mark.parametrize("shape", [(6144, 4096), (28672, 4096), (4096, 14336)])
def test_products_of_a_real_size(triton_twins, kind, shape, dtype):
    check_with_rounded_scales(triton_twins, matrix_of(kind, *shape, dtype), (1, 63, 200, 2500))
