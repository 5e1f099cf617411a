"""Gated DeltaNet against its definition, token by token in float64."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.recurrent.delta import DeltaMemory, DeltaWeights
from tests.kernels.recurrent.support import (
    SLOTS,
    assert_tentative_tokens_leave_no_trace,
    make_batch,
    randn,
)
from tests.kernels.support import DEVICE

LIMITS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaNs


def by_definition(x, rates, w, history, s):
    """One span's outputs, and both states after it."""
    x, rates, history, s = (each.double() for each in (x, rates, history, s))
    channels, heads, outputs = len(w.conv), len(w.decay), []
    history, s = history.view(channels, -1), s.view(heads, w.key_dim, -1)
    for token, (b, a) in zip(x, rates.view(len(x), 2, heads, 1), strict=True):
        window = torch.cat((history, token[:channels, None]), dim=1)
        history, qkv = window[:, 1:], F.silu((window * w.conv).sum(1)).view(heads // w.group, -1)
        q, k = (qkv[:, at : at + w.key_dim].repeat_interleave(w.group, 0) for at in (0, w.key_dim))
        q, k = (each / (each.square().sum(1, True) + 1e-6).sqrt() for each in (q, k))
        v = qkv[:, 2 * w.key_dim :].reshape(heads, -1)
        s = s * (w.decay[:, None] * F.softplus(a + w.dt_bias[:, None])).exp()[..., None]
        s = s + k[..., None] * (b.sigmoid() * (v - (k[..., None] * s).sum(1)))[:, None]
        y = (q[..., None] * s).sum(1) / w.key_dim**0.5
        y = y / (y.square().mean(1, True) + w.eps).sqrt() * w.gain
        outputs.append(y.flatten() * F.silu(token[channels:]))
    return torch.stack(outputs), history.flatten(), s.flatten()


def make_layer(shape, dtype, tokens, blocks):
    """Random weights, memory, and inputs whose last columns are the rates."""
    key_heads, group, key_dim, value_dim, kernel = shape
    heads, width = key_heads * group, 2 * key_dim + group * value_dim
    decay, gain = -torch.logspace(-2.5, 0.5, heads, device=DEVICE), randn(value_dim, dtype=dtype)
    conv = randn(key_heads * width, kernel, dtype=dtype) / 2
    weights = DeltaWeights(conv, decay, randn(heads), gain, 1e-6, key_dim, group)
    # As in a pool, other tensors lie between the blocks.
    sizes = (key_heads, width * (kernel - 1)), (heads, key_dim * value_dim)
    states = [randn(blocks, 2, *size)[:, 0] for size in sizes]
    memory = DeltaMemory(*states, randn(SLOTS, len(conv) + 2 * heads, dtype=dtype))
    return weights, memory, randn(tokens, len(conv) + heads * (value_dim + 2), dtype=dtype)


def check(kernels, dtype, counts, starts, shape=(2, 2, 16, 32, 4), repeats=0, limit=None):
    weights, memory, projected = make_layer(shape, dtype, sum(counts), len(counts) + 2)
    states, heads = memory[:2], len(weights.decay)
    x, rates = projected[:, : -2 * heads], projected[:, -2 * heads :]
    if repeats:  # one key throughout, written at the strength sigmoid(repeats), never decaying
        projected[:] = projected[0].clone()
        rates[:, :heads], rates[:, heads:] = repeats, -8
        # The query is that key, or their product might be near 0 and magnify the inputs' rounding.
        size = weights.key_dim
        x[:, :size], weights.conv[:size] = x[:, size : 2 * size], weights.conv[size : 2 * size]
    blocks = list(range(len(counts), 0, -1))
    for state in states:
        state[[block for block, start in zip(blocks, starts, strict=True) if not start]] = torch.nan
    before = [state.nan_to_num() for state in states]

    out = kernels.gated_delta(x, rates, weights, memory, make_batch(counts, starts, blocks))
    for block, *span, own in zip(blocks, *(t.split(counts) for t in (x, rates, out)), strict=True):
        expected = by_definition(*span, weights, *(state[block] for state in before))
        for actual, exact in zip(
            (own, *(s[block].flatten() for s in states)), expected, strict=True
        ):
            assert (actual - exact).norm() / exact.norm() < (limit or LIMITS[dtype])
    assert all(torch.equal(state[-1], old[-1]) for state, old in zip(states, before, strict=True))


def test_a_batch_of_short_and_long_spans(kernels, dtype):
    check(kernels, dtype, [1, 1, 3, 17, 65, 64], [0, 9, 0, 2, 0, 7])


def test_other_shapes(kernels):
    check(kernels, torch.float32, [2, 20], [5, 5], shape=(1, 3, 32, 16, 3))


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 12), marks=pytest.mark.slow)])
def test_a_token_that_repeats(kernels, dtype, seeds):
    """A chunk's 64 roundings to float16 may add up. The next chunk corrects the state."""
    shape, added_up = (1, 1, 16, 16, 4), None if dtype == torch.float32 else 64 * 2**-11
    for seed, strength in product(seeds, (4, 8)):
        for count, limit in (64, added_up), (128, None):
            torch.manual_seed(seed)
            check(kernels, dtype, [count], [0], shape, strength, limit)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="too large for the interpreter")
def test_the_shape_of_qwen3_5(triton_twins):
    counts, starts = [1] * 40 + [16, 700, 130], [3] * 40 + [0, 0, 64]
    check(triton_twins, torch.bfloat16, counts, starts, shape=(16, 2, 128, 128, 4))


def check_tentative_tokens(kernels, dtype, shape):
    weights, memory, projected = make_layer(shape, dtype, 120, 7)

    def run(inputs, batch):
        x, rates = inputs.tensor_split([-2 * len(weights.decay)], dim=1)
        return kernels.gated_delta(x, rates, weights, memory, batch)

    assert_tentative_tokens_leave_no_trace(run, projected, memory[:2], LIMITS[dtype])


@pytest.mark.slow
def test_rejected_drafts_leave_no_trace(kernels):
    check_tentative_tokens(kernels, torch.float32, (1, 2, 32, 16, 3))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="too large for the interpreter")
def test_rejected_drafts_leave_no_trace_at_the_shape_of_qwen3_5(triton_twins):
    check_tentative_tokens(triton_twins, torch.bfloat16, (16, 2, 128, 128, 4))
