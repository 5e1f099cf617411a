"""Products with quantised matrices against float64."""

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.experts.moe import Experts, mix_experts
from baton.kernels.experts.routing import Router
from baton.kernels.linear.packed import Packed, pack_weight
from baton.kernels.linear.quantized import Quantized, dense
from tests.kernels.support import DEVICE, DTYPES, assert_close, randn

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES[1:], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's, of NaNs
]
KINDS = pytest.mark.parametrize("kind", ["int4", "int8", "float8"])
ON_GPU = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def in_turn(inputs, size):
    return torch.arange(inputs) // size


def act_order_slice(inputs):
    """What one of two ranks holds."""
    return (torch.randperm(2 * inputs) // 64)[:inputs]


def random_matrix(kind, outputs, groups, dtype):
    shape, grid = (outputs, len(groups)), (outputs, int(groups.max()) + 1)
    if kind == "float8":
        codes = (randn(*shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        zeros, spread = torch.zeros(grid, device=DEVICE), 100
    else:
        low, high, stored = (0, 16, torch.uint8) if kind == "int4" else (-128, 128, torch.int8)
        codes = torch.randint(low, high, shape, dtype=stored, device=DEVICE)
        zeros, spread = torch.randint(low, high, grid, device=DEVICE).float(), (high - low) / 2.5
    scales = (torch.rand(grid, device=DEVICE) + 0.5) / spread / len(groups) ** 0.5
    return Quantized(codes, scales.to(dtype).float(), zeros, groups.to(DEVICE), dtype)


def check(kernels, matrix, rows, weights=None):
    (outputs, inputs), packed = matrix.codes.shape, kernels.pack_weight(matrix)
    x, bias = randn(rows + 1, inputs, dtype=matrix.dtype), randn(outputs, dtype=matrix.dtype)
    exact = x[1:].double() @ (dense(matrix) if weights is None else weights).double().T
    gate, up = exact.chunk(2, dim=1)
    x[0] = torch.nan  # as a padding row may be
    assert_close(kernels.linear(x, packed, bias)[1:], exact + bias)
    assert_close(kernels.gated_linear(x, packed)[1:], F.silu(gate) * up)


def check_with_rounded_scales(kernels, matrix, counts):
    """Packing rounds scales to 16 bits. So each weight is bounded, and then the sums over those."""
    from baton.kernels.linear.unpack_triton import expand

    weights, exact = expand(kernels.pack_weight(matrix), matrix.dtype), dense(matrix).float()
    bound = 2 * torch.finfo(matrix.dtype).eps * exact.abs().amax(1, keepdim=True)
    assert ((weights - exact).abs() <= bound).all()
    for rows in counts:
        check(kernels, matrix, rows, weights)


@KINDS
def test_every_code_is_unpacked_exactly(triton_twins, kind, dtype):
    from baton.kernels.linear.unpack_triton import expand

    matrix = random_matrix(kind, 4, in_turn(256, 32), dtype)
    every = torch.arange(256, device=DEVICE) % (16 if kind == "int4" else 256)
    matrix.codes.view(torch.uint8)[0] = (
        every.masked_fill(every % 128 == 127, 0) if kind == "float8" else every
    )
    packed = triton_twins.pack_weight(matrix)
    assert isinstance(packed, Packed)
    assert torch.equal(expand(packed, dtype), dense(matrix))


@KINDS
def test_a_slice_in_act_order(kernels, kind, dtype):
    check(kernels, random_matrix(kind, 72, act_order_slice(100), dtype), 2)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [100, 520])
def test_many_rows(triton_twins, rows, dtype):
    check(triton_twins, random_matrix("int4", 100, act_order_slice(150), dtype), rows)


@pytest.mark.parametrize(
    "groups",
    [in_turn(1152, 128), in_turn(200, 200), in_turn(512, 128)[77:300]],
    ids=["split among programs", "by channel, in part of a block", "cut through groups"],
)
def test_other_groups(triton_twins, groups, dtype):
    check(triton_twins, random_matrix("int4", 40, groups, dtype), 2)


@pytest.mark.parametrize(
    ("groups", "most_bits", "gathers"),
    [
        (in_turn(4096, 128), 4.25, False),
        (in_turn(4096, 32), 5, False),
        (torch.randperm(4096) // 128, 4.25, True),
    ],
)
def test_the_size_in_memory(groups, most_bits, gathers, dtype):
    packed = pack_weight(random_matrix("int4", 8, groups, dtype))
    assert packed.words.nbytes + packed.scales.nbytes <= most_bits * 4096
    assert (packed.order is not None) == gathers


@pytest.mark.parametrize(
    ("kind", "tokens", "shuffled"),
    [
        ("int4", 2, True),
        pytest.param("float8", 40, False, marks=pytest.mark.slow),
        pytest.param("int8", 250, False, marks=pytest.mark.slow),
    ],
)
def test_experts(triton_twins, kind, tokens, shuffled, dtype):
    """A rank holds three of five. In act-order, each has an order of its own."""

    def matrices(outputs, inputs):
        orders = (act_order_slice(inputs) if shuffled else in_turn(inputs, 64) for _ in range(3))
        return [random_matrix(kind, outputs, groups, dtype) for groups in orders]

    weights = matrices(80, 128), matrices(128, 40)
    x = randn(tokens, 128, dtype=dtype)
    logits = (torch.rand(tokens, 5, device=DEVICE).argsort() / 4).to(dtype)  # no ties
    plain = (torch.stack([dense(each).float() for each in matrices]) for matrices in weights)
    exact = mix_experts(x.float(), logits, Experts(*plain, 1, Router(2, True)))
    experts = Experts(*map(triton_twins.pack_experts, weights), 1, Router(2, True))
    assert_close(triton_twins.mix_experts(x, logits, experts), exact)


@ON_GPU
@KINDS
@pytest.mark.parametrize("shape", [(6144, 4096), (28672, 4096), (4096, 14336)])
def test_products_of_a_real_size(triton_twins, kind, shape, dtype):
    matrix = random_matrix(kind, shape[0], in_turn(shape[1], 128), dtype)
    for rows in (1, 63, 200, 2500):
        check(triton_twins, matrix, rows)


@ON_GPU
@pytest.mark.parametrize("rows", [1, 64])
def test_products_in_a_graph_give_the_bits_of_products_in_turn(triton_twins, rows, dtype):
    """They overlap there, and their splits arrive in any order."""
    up = random_matrix("int4", 8192, torch.randperm(4096) // 128, dtype)
    down = random_matrix("float8", 4096, in_turn(4096, 4096), dtype)
    up, down = pack_weight(up), pack_weight(down)

    def forward(x, pause):
        for _ in range(4):
            pause()
            x = triton_twins.gated_linear(x, up)
            pause()
            x = triton_twins.linear(x, down, None)
        return x

    x, graph = randn(rows, 4096, dtype=dtype), torch.cuda.CUDAGraph()
    forward(x, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        replayed = forward(x, lambda: None)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(replayed, forward(x, torch.cuda.synchronize))
