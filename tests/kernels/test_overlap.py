"""Kernels that overlap in a CUDA graph give the very bits that they give one at a time."""

from dataclasses import replace

import pytest
import torch

from baton.kernels.attention.plan import Scoring, Tiling
from baton.kernels.state.rows import MAX_RUN
from tests.kernels.support import DEVICE, ints, make_batch, randn


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(
    "counts",
    [[1], [5] * 4, [1] * 64, [5] * 16, [1, 40], [*[1] * 20, 364], [*[5] * 60, 500, 400]],
    ids=lambda counts: f"{sum(counts)} tokens in {len(counts)} rows",
)
def test_layers_in_a_graph_equal_layers_run_in_turn(triton_twins, counts):
    kernels, dtype, rows, tokens = triton_twins, torch.bfloat16, len(counts), sum(counts)
    shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    qkv, out, gate_up, down = (randn(*shape, dtype=dtype) / 64 for shape in shapes)
    gain, rotations = randn(4096, dtype=dtype), randn(512, 128)
    cache, table = randn(2, rows * 32, 8, 16, 128, dtype=dtype), ints(range(rows * 32))
    spans = [(count, 512) for count in counts]
    batch = make_batch(spans, Tiling.fit(32, 8, 132), table.view(rows, 32), tokens)
    slots = batch.positions + ints(range(rows)).repeat_interleave(ints(counts)) * 512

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
        if kernel is not kernels.paged_attention:
            return kernel(*arguments)
        # Decodes and prompt chunks overlap within the one call, so each kind gets its own.
        queries, cache, batch, scoring = arguments
        short = kernel(queries, cache, replace(batch, tall=batch.tall[:0]), scoring)
        torch.cuda.synchronize()
        tall = kernel(queries, cache, replace(batch, short=batch.short[:0]), scoring)
        return torch.where(is_tall[:, None], tall, short)

    is_tall = (ints(counts) > MAX_RUN).repeat_interleave(ints(counts))
    x, graph = randn(tokens, 4096, dtype=dtype), torch.cuda.CUDAGraph()
    forward(x, alone)
    with torch.cuda.graph(graph):
        replayed = forward(x, lambda kernel, *arguments: kernel(*arguments))
    for _ in range(20):
        x.normal_()  # so that a stale read cannot find the right value
        graph.replay()
        assert torch.equal(replayed, forward(x, alone))
