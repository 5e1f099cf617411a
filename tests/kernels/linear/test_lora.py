"""Adapters' terms against products in float64, token by token."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from baton.kernels.linear.lora import Stack, plan_tiles
from tests.kernels.support import DEVICE, assert_close, ints, randn

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
SLOTS = 3


def make_stack(inputs, widths, rank, dtype):
    a = randn(SLOTS, len(widths) * rank, inputs) / inputs**0.5
    b, bias = randn(SLOTS, sum(widths), rank) / rank**0.5 / 4, randn(SLOTS, sum(widths)) / 4
    return Stack(a.to(dtype), b.to(dtype), bias.to(dtype), widths)


def exact(y, x, stack, slots, gated):
    y = y.double()
    for slot in range(SLOTS):
        a, b = stack.a[slot].double().chunk(len(stack.widths)), stack.b[slot].double()
        change = torch.cat([up @ down for up, down in zip(b.split(stack.widths), a, strict=True)])
        y = y + (ints(slots) == slot + 1)[:, None] * (x.double() @ change.T + stack.bias[slot])
    return F.silu(y[:, : stack.widths[0]]) * y[:, stack.widths[0] :] if gated else y


@pytest.mark.parametrize("tokens", [1, 2, 17, 32, 256, 257, 700])
def test_tiles_hold_each_token_once_in_a_shape_that_a_graph_can_keep(tokens):
    worst = np.arange(tokens, dtype=np.int32)[::-1] % 9
    cases = [worst, np.minimum(np.arange(tokens), 8), np.full(tokens, 5)]
    for slots in cases:
        tiles = plan_tiles(slots, 8)
        assert tiles.shape == plan_tiles(worst, 8).shape
        found = [(token, tile[0]) for tile in tiles for token in tile[1:] if token >= 0]
        assert sorted(found) == list(enumerate(slots))


@pytest.mark.parametrize(
    ("tokens", "inputs", "widths", "rank"),
    [
        (40, 600, (300, 20, 20, 6), 16),
        (5, 70, (37,), 32),
        (9, 64, (270, 270), 32),
        (260, 600, (24, 24), 16),
        pytest.param(260, 100, (130, 8, 8), 128, marks=pytest.mark.slow),
        *(
            pytest.param(tokens, *shape, 16, marks=needs_gpu)
            for tokens in (32, 2000)
            for shape in [(4096, (4096, 1024, 1024)), (4096, (14336, 14336)), (14336, (4096,))]
        ),
    ],
)
def test_each_token_gets_its_own_adapters_term(kernels, dtype, tokens, inputs, widths, rank):
    slots = np.random.default_rng(0).choice([0, 1, 3, 3], tokens).astype(np.int32)
    stack, gated = make_stack(inputs, widths, rank, dtype), len(widths) == 2
    x, y = (
        randn(tokens, inputs + 16, dtype=dtype)[:, :inputs],
        randn(tokens, sum(widths), dtype=dtype),
    )
    wanted = exact(y, x, stack, slots, gated)
    stack.a[1] = stack.b[1] = stack.bias[1] = torch.nan  # no token has that slot
    assert_close(kernels.add_adapters(y, x, stack, ints(plan_tiles(slots, SLOTS)), gated), wanted)


@needs_gpu
@pytest.mark.parametrize("rank", [16, 64])
def test_overlapping_in_a_graph_changes_no_bit(triton_twins, rank):
    kernels, dtype, graph = triton_twins, torch.bfloat16, torch.cuda.CUDAGraph()
    x, gain = randn(32, 4096, dtype=dtype), randn(4096, dtype=dtype)
    shapes = [(4096, (14336, 14336)), (14336, (4096,))]
    layers = [
        (randn(sum(widths), inputs, dtype=dtype) / 64, make_stack(inputs, widths, rank, dtype))
        for inputs, widths in shapes
    ]
    tiles = ints(plan_tiles(np.arange(32, dtype=np.int32) % (SLOTS + 1), SLOTS))

    def forward(x, pause):
        for _ in range(4):
            x = kernels.add_norm(x, None, gain, None, 1e-5)[0]
            for weight, stack in layers:
                y = kernels.linear(x, weight, None)
                pause()
                x = kernels.add_adapters(y, x, stack, tiles, len(stack.widths) == 2)
                pause()
        return x

    forward(x, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        replayed = forward(x, lambda: None)
    for _ in range(20):
        x.normal_()  # so that a stale read cannot find the right value
        graph.replay()
        assert torch.equal(replayed, forward(x, torch.cuda.synchronize))
