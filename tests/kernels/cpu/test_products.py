"""Products with panels, against the dequantised weights in float64."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from baton.engine.config import EngineConfig
from baton.engine.execution.device import choose_kernels
from baton.kernels.cpu import compiler, integer_products, integer_vnni, products, unpack
from baton.kernels.linear.panels import to_panels
from baton.kernels.linear.quantized import Quantized, dense
from baton.models.quantization.rounding import round_to
from baton.models.quantization.scheme import Scheme
from tests.kernels.support import assert_close

pytestmark = pytest.mark.skipif(not compiler.is_supported(), reason="the twins run on this CPU")


def with_offsets(weight):
    matrix = round_to(Scheme("int4", 1, 32), weight)
    zeros = torch.randint_like(matrix.zeros, 16)
    return replace(matrix, zeros=zeros, offsets=torch.randn_like(zeros) / 50)


def k_quant(weight, bits, size):
    """As GGUF has them: scales and offsets are small multiples of a float16 for 256 weights."""
    outputs, inputs = weight.shape

    def factors():
        units = (torch.randn(outputs, inputs // 256) / 2 ** (bits + 10)).half().float()
        counts = torch.randint(-128, 128, (outputs, inputs // size))
        return units.repeat_interleave(256 // size, dim=1) * counts

    codes = torch.randint(2**bits, weight.shape, dtype=torch.int8 if bits > 4 else torch.uint8)
    scales = factors()
    zeros, offsets = (32, None) if bits == 6 else (0, factors())
    grid = scales, torch.full_like(scales, zeros), torch.arange(inputs) // size
    return Quantized(codes, *grid, weight.dtype, offsets=offsets, narrow_bits=bits * (bits > 4))


# How each is made, and the most bits that it may take for a weight.
FORMS = {
    "float32": (lambda w: w, 32),
    "bfloat16": (lambda w: w.bfloat16().float(), 16),
    "float16": (lambda w: w.half().float(), 16),
    "int4": (lambda w: replace(round_to(Scheme("int4", 1, 32), w.half()), dtype=w.dtype), 4.5),
    "act-order": (lambda w: round_to(Scheme("int4", 1, 64, act_order=True), w), 4.5),
    "offsets": (with_offsets, 6),
    "Q4_K": (lambda w: k_quant(w, 4, 32), 4.75),
    "Q5_K": (lambda w: k_quant(w, 5, 32), 5.75),
    "Q6_K": (lambda w: k_quant(w, 6, 16), 7.25),
    "mxfp4": (lambda w: round_to(Scheme("mxfp4", 1, 32), w), 4.5),
    "int8": (lambda w: round_to(Scheme("int8", 1, 16), w), 10),
    "float8": (lambda w: round_to(Scheme("float8", 1, 0), w), 8.2),
}


def make(form, outputs=150, inputs=512):
    return FORMS[form][0](torch.randn(outputs, inputs) / inputs**0.5)


def check(matrix, counts):
    panels, weight = to_panels(matrix), dense(matrix)
    assert_close(panels.rows(torch.arange(len(weight))), weight)
    for count in counts:
        x = torch.randn(count, weight.shape[1])
        assert_close(products.linear(x, panels, None), x.double() @ weight.double().T)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("form", FORMS)
def test_a_form_stays_narrow_and_exact(form):
    check(make(form), (1, 107))
    panels = to_panels(make(form, 128))
    size = panels.codes.nbytes + (0 if panels.factors is None else panels.factors.nbytes)
    assert 8 * size <= FORMS[form][1] * 128 * 512


@pytest.mark.parametrize("form", ["bfloat16", "act-order", "Q5_K", "float8"])
def test_a_slice_that_cuts_through_groups(form):
    matrix, cut = make(form), slice(21, 130)
    check(matrix[:, cut] if form == "bfloat16" else matrix.part(slice(None), cut), (0, 1))


@pytest.mark.skipif(not compiler.host().has("avx2"), reason="the code must run here")
@pytest.mark.parametrize("features", ["+avx2,+fma,+f16c", "+avx,+fma,+f16c"])
def test_narrower_vectors(features, monkeypatch):
    """Without AVX2, the kernel is the one that Arm gets."""
    for module in (compiler, integer_products, products, unpack):
        monkeypatch.setattr(module, "host", lambda: compiler.Target("x86-64", features))
    caches = products._multiply, products._plan
    try:
        for cache in caches:
            cache.cache_clear()
        for form in ("int4", "mxfp4"):
            check(make(form), (1, 10))
    finally:
        for cache in caches:
            cache.cache_clear()


def test_the_tiles_of_avx_512_on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "host", lambda: compiler.Target("x86-64", "+avx512f"))
    monkeypatch.setattr(products, "_plan", products._plan.__wrapped__)
    for form in ("float16", "Q6_K"):
        check(make(form), (6, 8, 24, 107))


@pytest.mark.skipif(not compiler.host().has("avx2"), reason="the code must run here")
@pytest.mark.parametrize("digits", [1, 3])
def test_the_integer_kernels_agree_bit_for_bit(monkeypatch, digits):
    def add_dots(sums, unsigned, signed):
        """VNNI's instruction, for a processor that may lack it."""
        for shift in range(0, 32, 8):
            sums += (unsigned >> shift & 255) * ((signed >> shift & 255 ^ 128) - 128)
        return sums

    monkeypatch.setattr(integer_vnni, "_add_dots", add_dots)
    monkeypatch.setattr(integer_vnni, "multiply", integer_vnni.multiply.__wrapped__)
    monkeypatch.setattr(products, "_plan", products._plan.__wrapped__)
    panels, x, found = to_panels(make("Q4_K")), torch.randn(107, 512), []
    panels.codes[0], x[0], x[1] = -1, -1, 1  # the largest codes and inputs, for sums of 16 bits
    for features in ("+avx2", "+avx2,+avx512vnni"):
        target = compiler.Target("x86-64", features)
        monkeypatch.setattr(integer_products, "host", lambda target=target: target)
        found.append([products.linear(x[:n], panels, None, digits) for n in (1, 3, 8, 107)])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("form", ["int4", "Q4_K", "act-order"])
def test_inputs_of_very_different_sizes_keep_float32s_precision(form):
    matrix, x = make(form), torch.randn(5, 512) * 10 ** (2 * torch.randn(5, 512))
    x[1], x[2], x[3, 7] = 0, 1, torch.nan
    found, weight = products.linear(x, to_panels(matrix), None), dense(matrix).double()
    errors = (found - x.double() @ weight.T).abs()
    bounds = 1e-6 * x.abs().sum(1, keepdim=True) * weight.abs().amax(1)
    assert (errors <= bounds)[[0, 1, 2, 4]].all()
    assert found[3].isnan().all()


@pytest.mark.skipif(not compiler.host().has("avx2"), reason="only x86 rounds activations")
@pytest.mark.parametrize("form", ["int4", "Q4_K"])
def test_eight_bit_activations_have_a_scale_for_32_inputs(form):
    matrix, whole = make(form), torch.randint(-127, 128, (107, 16, 32))
    whole[:, :, 3], units = 127, torch.rand(107, 16, 1) + 0.1
    x = (whole - 0.4 * torch.rand(whole.shape) * (whole.abs() < 127)) * units
    expected = (whole * units).flatten(1).double() @ dense(matrix).double().T
    for count in (1, 8, 107):
        found = products.linear(x[:count].flatten(1), to_panels(matrix), None, digits=1)
        assert_close(found / 100, expected[:count] / 100)


@pytest.mark.parametrize("form", ["int4", "bfloat16"])
def test_a_row_does_not_depend_on_its_batch_or_on_threads(threads, form):
    panels, x = to_panels(make(form, 1000)), torch.randn(107, 512)
    threads(1)
    alone = torch.cat([products.linear(row[None], panels, None) for row in x])
    for count, team in ((2, 2), (3, 5), (6, 1), (7, 2), (8, 3), (49, 2), (107, 4)):
        threads(team)
        assert products.linear(x[:count], panels, None).equal(alone[:count])


def test_callers_at_once(threads):
    panels, x = to_panels(make("int4", 1000)), torch.randn(4, 1, 512)
    expected = [products.linear(row, panels, None) for row in x]

    def repeats(index):
        threads(3)
        outputs = (products.linear(x[index], panels, None) for _ in range(500))
        return all(output.equal(expected[index]) for output in outputs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeats, range(4)))


@pytest.mark.skipif(not compiler.host().has("avx2"), reason="only x86 rounds activations")
@pytest.mark.parametrize(("choice", "digits"), [("auto", 3), ("off", 3), ("on", 1)])
def test_only_the_flag_gives_eight_bit_activations(choice, digits):
    kernels = choose_kernels(EngineConfig(activation_quantization=choice), torch.device("cpu"))
    panels, x = to_panels(make("int4")), torch.randn(3, 512)
    assert kernels.linear(x, panels, None).equal(products.linear(x, panels, None, digits))
    assert kernels.gated_linear(x, panels).equal(products.gated_linear(x, panels, digits))
