"""Kernels that overlap in a CUDA graph give the very bits that they give one at a time."""

import pytest
import torch

from baton.kernels.attention.plan import Scoring, Tiling
from tests.kernels.support import DEVICE, ints, make_batch, randn


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(("rows", "new"), [(1, 1), (4, 5), (64, 1), (16, 5)])
def test_layers_in_a_graph_equal_layers_run_in_turn(triton_twins, rows, new):
    kernels, dtype = triton_twins, torch.bfloat16
    shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    qkv, out, gate_up, down = (randn(*shape, dtype=dtype) / 64 for shape in shapes)
    gain, rotations = randn(4096, dtype=dtype), randn(512, 128)
    cache, table = randn(2, rows * 32, 8, 16, 128, dtype=dtype), ints(range(rows * 32))
    batch = make_batch(
        [(new, 512)] * rows, Tiling.fit(32, 8, 132), table.view(rows, 32), rows * new
    )
    slots = batch.positions + ints(range(rows)).repeat_interleave(new) * 512

    def forward(x, run):
        residual = None
        for _ in range(4):
            x, residual = run(kernels.add_norm, x, residual, gain, None, 1e-5)
            x = run(kernels.linear, x, qkv, None)
            x = run(kernels.rope_and_store, x, rotations, batch.positions, slots, cache)
            x = run(kernels.paged_attention, x, cache, batch, Scoring())
            x = run(kernels.linear, x, out, None)
            x, residual = run(kernels.add_norm, x, residual, gain, None, 1e-5)
            x = run(kernels.linear, run(kernels.gated_linear, x, gate_up), down, None)
        return x

    def alone(kernel, *arguments):
        torch.cuda.synchronize()
        return kernel(*arguments)

    x, graph = randn(rows * new, 4096, dtype=dtype), torch.cuda.CUDAGraph()
    forward(x, alone)
    with torch.cuda.graph(graph):
        replayed = forward(x, lambda kernel, *arguments: kernel(*arguments))
    for _ in range(20):
        x.normal_()  # so that a stale read cannot find the right value
        graph.replay()
        assert torch.equal(replayed, forward(x, alone))
