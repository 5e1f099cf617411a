"""Mamba's convolution and scan against their definition, token by token in float64."""

import pytest
import torch
import torch.nn.functional as F

from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights
from tests.kernels.recurrent.support import (
    SLOTS,
    assert_tentative_tokens_leave_no_trace,
    make_batch,
)
from tests.kernels.support import DEVICE, assert_close, randn

LIMITS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Heads, their size, groups, the state's size, the convolution's. Mamba's heads have one channel.
TINY = {"mamba": (40, 1, 1, 12, 3), "mamba2": (2, 40, 2, 12, 4)}
REAL = {"jamba": (8192, 1, 1, 16, 4), "nemotron_h": (128, 64, 8, 128, 4)}
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="too large for the interpreter")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaNs


class Layer:
    """A convolution of x, B and C, then a scan. A token's inputs are those, dt and the gate."""

    def __init__(self, shape, dtype, blocks):
        heads, head_dim, groups, size, kernel = shape
        self.inner, channels = heads * head_dim, heads * head_dim + groups * 2 * size
        self.widths, self.dtype = [channels, heads, self.inner], dtype
        self.conv = randn(channels, kernel, dtype=dtype) / 2, randn(channels, dtype=dtype)
        rates = torch.logspace(-2.5, 0.5, heads * (size if head_dim == 1 else 1), device=DEVICE)
        self.weights = SsmWeights(
            -rates.view(heads, -1), randn(heads), randn(heads), size, (0.2, 2.0)
        )
        # As in a pool, other tensors lie between the blocks.
        sizes = self.inner * (kernel - 1), groups * 2 * size * (kernel - 1), self.inner * size
        self.states = [randn(blocks, 2, 1, width)[:, 0] for width in sizes]
        self.records = randn(SLOTS, 2 * channels + heads, dtype=dtype).tensor_split([channels], 1)

    def inputs(self, tokens):
        return randn(tokens, sum(self.widths), dtype=self.dtype)

    def run(self, kernels, inputs, batch):
        raw, dt, gate = inputs.split(self.widths, dim=1)
        xbc = kernels.causal_conv(raw, *self.conv, self.states[:2], self.records[0], batch)
        scanned = SsmInputs(*xbc.tensor_split([self.inner], dim=1), dt, gate)
        return kernels.selective_scan(scanned, self.weights, self.states[2], self.records[1], batch)

    def by_definition(self, inputs, *states):
        """One span's outputs, and the three states after it."""
        w, (weight, bias), outputs = self.weights, self.conv, []
        history = torch.cat(states[:2], dim=1).double().view(len(weight), -1)
        h = states[2].double().view(len(w.decay), -1, w.state_size)
        for raw, dt, gate in zip(*inputs.double().split(self.widths, dim=1), strict=True):
            window = torch.cat((history, raw[:, None]), dim=1)
            history, xbc = window[:, 1:], F.silu((window * weight).sum(1) + bias)
            x, bc = xbc[: self.inner].view(len(h), -1), xbc[self.inner :].view(-1, 2, w.state_size)
            b, c = bc.repeat_interleave(len(h) // len(bc), 0)[:, :, None].unbind(1)
            step = F.softplus(dt + w.dt_bias).clamp(*w.time_step_limit)[:, None]
            h = h * (step * w.decay).exp()[:, None] + (step * x)[..., None] * b
            outputs.append(((h * c).sum(2) + w.skip[:, None] * x).flatten() * F.silu(gate))
        return torch.stack(outputs), history[: self.inner], history[self.inner :], h


def check(kernels, dtype, shape, counts, starts):
    layer, blocks = Layer(shape, dtype, len(counts) + 2), list(range(len(counts), 0, -1))
    for state in layer.states:
        state[[block for block, start in zip(blocks, starts, strict=True) if not start]] = torch.nan
    before, inputs = [state.nan_to_num() for state in layer.states], layer.inputs(sum(counts))

    out = layer.run(kernels, inputs, make_batch(counts, starts, blocks))
    for block, fed, own in zip(blocks, inputs.split(counts), out.split(counts), strict=True):
        expected = layer.by_definition(fed, *(state[block] for state in before))
        for actual, exact in zip((own, *(s[block] for s in layer.states)), expected, strict=True):
            assert (actual.flatten() - exact.flatten()).norm() / exact.norm() < LIMITS[dtype]
    for state, old in zip(layer.states, before, strict=True):
        assert torch.equal(state[[0, -1]], old[[0, -1]])


def check_drafts(kernels, dtype, shape):
    layer = Layer(shape, dtype, 7)
    assert_tentative_tokens_leave_no_trace(
        lambda *given: layer.run(kernels, *given), layer.inputs(120), layer.states, LIMITS[dtype]
    )


@pytest.mark.parametrize("shape", TINY)
def test_a_batch_of_short_and_long_spans(kernels, shape):
    longest = 65 if shape == "mamba2" else 18  # past a chunk, which Mamba has none of
    check(kernels, torch.float32, TINY[shape], [1, 2, 17, longest], [0, 9, 0, 2])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 16, 2, 32, 2), (16, 1, 1, 16, 4)], ids=["mamba2", "mamba"])
def test_other_shapes_and_types(kernels, dtype, shape):
    check(kernels, dtype, shape, [3, 64], [5, 5])


@pytest.mark.slow
@pytest.mark.parametrize("shape", TINY)
def test_rejected_drafts_leave_no_trace(kernels, shape):
    check_drafts(kernels, torch.float32, TINY[shape])


@needs_gpu
@pytest.mark.parametrize("shape", REAL)
def test_real_shapes(triton_twins, shape):
    counts, starts = [1] * 20 + [16, 700, 130], [3] * 20 + [0, 0, 64]
    check(triton_twins, torch.bfloat16, REAL[shape], counts, starts)
    check_drafts(triton_twins, torch.bfloat16, REAL[shape])


@pytest.mark.parametrize("widths", [(10, 12, 12), (48,)])
def test_each_section_is_normalised_on_its_own(kernels, dtype, widths):
    x, gain = randn(3, sum(widths), dtype=dtype), randn(sum(widths))
    x[:, : widths[0]] *= 9
    parts = [p / (p.square().mean(1, True) + 0.01).sqrt() for p in x.double().split(widths, 1)]
    assert_close(kernels.section_norm(x, widths, gain, 0.01), torch.cat(parts, dim=1) * gain)
