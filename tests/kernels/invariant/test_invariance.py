"""A token's result is bit for bit the same in any batch.

Without a GPU, Triton's interpreter runs the kernels with a model of a tensor core in place of
NumPy's product. That checks their order of operations. Only a card can check the model.
"""

import numpy as np
import pytest
import torch

from baton.kernels.attention.paged import paged_attention
from baton.kernels.attention.plan import Scoring, Tiling
from baton.kernels.backend import deterministic_kernels
from baton.kernels.experts.moe import Experts
from baton.kernels.experts.routing import Router
from tests.kernels.support import DEVICE, assert_close, ints, make_batch, randn

ON_GPU = DEVICE.type == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float16


@pytest.fixture
def triton_invariant(triton_twins, monkeypatch):
    from triton.runtime import interpreter

    def dot(self, left, right, total, *_):
        """Sixteen products at a time are added to the accumulator, which is then rounded."""
        result, a, b = total.data, left.data.astype(np.float64), right.data.astype(np.float64)
        for at in range(0, len(b), 16):
            result = (result + a[:, at : at + 16] @ b[at : at + 16]).astype(np.float32)
        return interpreter.TensorHandle(result, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    return deterministic_kernels(torch.device("cuda"))


def attend(kernels, queries, cache, table, chunks, scoring, processors):
    """Computes the last tokens of one context in `chunks`, each in a step of its own."""
    end, results = table.shape[1] * 16 - len(queries), []
    tiling = Tiling.fit(queries.shape[1], cache.shape[2], processors)
    for part in queries.split(chunks):
        batch = make_batch([(len(part), end := end + len(part))], tiling, table)
        results.append(kernels(part, cache, batch, scoring))
    return torch.cat(results)


SCORINGS = {
    "plain": lambda: Scoring(),
    "window": lambda: Scoring(window=300, sinks=randn(4)),
    "others": lambda: Scoring(cap=5, slopes=randn(4).abs() / 99, window=400, chunked=True),
}


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("context", "dim"),
    [(528, 24), pytest.param(4624, 16, marks=pytest.mark.slow)]
    + [(context, dim) for context in (1040, 20496) for dim in (64, 128, 256, 512) if ON_GPU],
)
def test_attention_is_the_same_prefilled_verified_or_decoded(
    triton_invariant, scoring, context, dim
):
    """The tokens straddle the end of a segment. In float32, no rounding hides a difference."""
    dtype, scoring, blocks = HALF if ON_GPU else torch.float32, SCORINGS[scoring](), context // 16
    queries, cache = randn(36, 4, dim, dtype=dtype), randn(2, blocks, 1, 16, dim, dtype=dtype)
    inputs = queries, cache, ints(np.random.default_rng(0).permutation(blocks)[None])
    whole = attend(triton_invariant.paged_attention, *inputs, [36], scoring, 1)
    exact = attend(paged_attention, queries.float(), cache.float(), inputs[2], [36], scoring, 1)
    assert_close(whole, exact)
    for chunks, processors in ([17, 5, 1, 13], 1), ([1, 22, 1, 12], 2), ([16, 3, 17], 132):
        parts = attend(triton_invariant.paged_attention, *inputs, chunks, scoring, processors)
        assert torch.equal(parts, whole)


def test_attention_is_the_same_beside_other_sequences(triton_invariant):
    dtype, tiling = HALF if ON_GPU else torch.float32, Tiling.fit(4, 2, 8)
    shapes, table = [(1, 600), (3, 520), (20, 30), (1, 9)], ints(np.arange(160).reshape(4, 40))
    queries, cache = randn(25, 4, 16, dtype=dtype), randn(2, 160, 2, 16, 16, dtype=dtype)
    attention = triton_invariant.paged_attention
    together = attention(queries, cache, make_batch(shapes, tiling, table), Scoring())
    alone = [
        attention(part, cache, make_batch([shape], tiling, table[row:]), Scoring())
        for row, (part, shape) in enumerate(zip(queries.split([1, 3, 20, 1]), shapes, strict=True))
    ]
    assert torch.equal(together, torch.cat(alone))


def assert_rows_are_independent(function, inputs, counts):
    whole = function(*inputs)
    for count in counts:
        assert torch.equal(function(*(each[-count:].clone() for each in inputs)), whole[-count:])
    return whole


COUNTS = (1, 17, 33, 65, 129, 256, 700, 2048) if ON_GPU else (1, 17, 33)
LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]


@pytest.mark.parametrize(("outputs", "inputs"), [(2, 70), (528, 96)] + LLAMA * ON_GPU)
def test_products(triton_invariant, dtype, outputs, inputs):
    x, bias = randn(2 * COUNTS[-1], inputs, dtype=dtype), randn(outputs, dtype=dtype)
    weight, kernels = randn(outputs, inputs, dtype=dtype) * inputs**-0.5, triton_invariant
    exact = x.double() @ weight.double().T
    whole = assert_rows_are_independent(lambda x: kernels.linear(x, weight, bias), [x], COUNTS)
    assert_close(whole, exact + bias)
    assert_rows_are_independent(
        lambda x: kernels.gated_linear(x, weight), [x], COUNTS[:: 1 if ON_GPU else 3]
    )
    wide = assert_rows_are_independent(lambda x: kernels.float32_linear(x, weight), [x], [1])
    assert_close(wide, exact)


@pytest.mark.parametrize("gated", [False, True])
def test_every_tuned_tile_gives_the_same_product(triton_invariant, gated):
    from baton.kernels.invariant import matmul_triton as tuned

    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    dtype = HALF if ON_GPU else torch.float32
    operands = tuned.Operands.of(randn(9, 512, dtype=dtype), randn(96, 512, dtype=dtype) / 22)
    few = {tile for tiles in tuned.FEW_TILES.values() for tile in tiles}
    results = [tuned.multiply_few(operands, None, gated, tile) for tile in few]
    results += [tuned.many.multiply_many(operands, None, gated, t, 4) for t in tuned.MANY_TILES]
    assert all(torch.equal(result, results[0]) for result in results)


def test_experts(triton_invariant):
    """The counts reach each of the tiles."""
    dtype, (tokens, size) = (HALF, (4096, 1024)) if ON_GPU else (torch.float32, (100, 64))
    weights = (randn(4, rows, size, dtype=dtype) * size**-0.5 for rows in (2 * size, size))
    experts = Experts(*weights, 0, Router(2, True))
    inputs = randn(tokens, size, dtype=dtype), randn(tokens, 4, dtype=dtype)
    mix = triton_invariant.mix_experts
    assert_rows_are_independent(lambda *each: mix(*each, experts), inputs, (1, 30))


def test_log_probabilities(triton_invariant):
    logits = randn(5, 9001, dtype=HALF) * 3
    whole = assert_rows_are_independent(triton_invariant.log_softmax, [logits], (1, 2))
    assert_close(whole, logits.double().log_softmax(-1))
    values, ids = triton_invariant.top_tokens(tied := whole.round(), 20)
    ranked = tied.sort(descending=True, stable=True)
    assert torch.equal(ids, ranked.indices[:, :20])
    assert torch.equal(values, ranked.values[:, :20])
