"""Gated DeltaNet for short spans, such as decode steps: the whole layer in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next
from baton.kernels.recurrent import delta
from baton.kernels.recurrent.conv_triton import convolve_token, load_history, store_history
from baton.kernels.recurrent.delta import DeltaMemory, DeltaWeights
from baton.kernels.recurrent.functions_triton import silu, softplus
from baton.kernels.recurrent.spans_triton import read_span

_L2_EPS = tl.constexpr(delta.L2_EPS)
STEP_WARPS = 8


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPS)


@triton.jit
def gated_norm(y: tl.tensor, gate: tl.tensor, gain: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """The RMSNorm of `y` along its last dimension, times `silu(gate)`."""
    y *= tl.rsqrt(tl.sum(y * y, -1, keep_dims=True) / y.shape[-1] + eps)
    return y * gain.to(tl.float32) * silu(gate.to(tl.float32))


@triton.jit
def read_rates(
    rates: tl.tensor, live: tl.tensor, decay: tl.tensor, dt_bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`beta` and `g` from one head's entries of `rates`. Both are 0 where not `live`."""
    beta = tl.sigmoid(tl.load(rates, live, 0.0).to(tl.float32))
    a = tl.load(rates + HEADS, live, 0.0).to(tl.float32) + tl.load(dt_bias)
    return tl.where(live, beta, 0.0), tl.where(live, tl.load(decay) * softplus(a), 0.0)


@triton.jit
def _delta_step(
    x: tl.tensor,
    x_stride: tl.tensor,
    rates: tl.tensor,
    rates_stride: tl.tensor,
    conv: tl.tensor,
    decay: tl.tensor,
    dt_bias: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    conv_state: tl.tensor,
    conv_state_stride: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    records: tl.tensor,
    records_stride: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KERNEL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Advances one span in one key head, and in the value heads that share its query and key.

    A head's state is read once and written once, however many tokens pass through it.
    """
    width: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    heads: tl.constexpr = KEY_HEADS * GROUP
    channels: tl.constexpr = KEY_HEADS * width
    start_next(OVERLAP)
    span, key_head = read_span(spans, tl.program_id(0) // KEY_HEADS), tl.program_id(0) % KEY_HEADS
    column = tl.arange(0, VALUE_DIM)
    cell = tl.arange(0, KEY_DIM)[:, None] * VALUE_DIM + column[None, :]
    history, keys = conv_state + span.block * conv_state_stride, tl.arange(0, 2 * KEY_DIM)
    keys += key_head * width
    await_previous(OVERLAP)

    first_key_window = load_history(history + keys * (KERNEL - 1), span.has_state, KERNEL)
    for member in range(tl.where(span.count > 0, GROUP, 0)):
        head = key_head * GROUP + member
        own_state = state + head * (KEY_DIM * VALUE_DIM)
        s = tl.load(own_state + span.block * state_stride + cell, span.has_state, 0.0)
        values = key_head * width + 2 * KEY_DIM + member * VALUE_DIM + column
        key_window = first_key_window
        value_window = load_history(history + values * (KERNEL - 1), span.has_state, KERNEL)
        for index in range(-span.replayed, span.count):
            token = span.first + index
            own, own_rates = x + token * x_stride, rates + token * rates_stride + head
            if index < 0:
                own = records + (span.replay_slot + index) * records_stride
                own_rates = own + channels + head
            raw_qk, raw_v = tl.load(own + keys), tl.load(own + values)
            gate = tl.load(own + channels + head * VALUE_DIM + column, index >= 0, 0.0)
            beta, g = read_rates(own_rates, True, decay + head, dt_bias + head, heads)
            qk, key_window = convolve_token(key_window, raw_qk, conv + keys * KERNEL, 0.0)
            v, value_window = convolve_token(value_window, raw_v, conv + values * KERNEL, 0.0)
            q, k = unit_length(qk.reshape(2, KEY_DIM)).T.split()
            s *= tl.exp(g)
            s += k[:, None] * (beta * (v - tl.sum(s * k[:, None], 0)))[None, :]

            is_snapshot = (index + 1 == span.snapshot_at).to(tl.int32)
            for store in range(tl.where(index + 1 == span.certain, 0, 1), 1 + is_snapshot):
                block = tl.where(store == 0, span.block, span.snapshot_block)
                tl.store(own_state + block * state_stride + cell, s)
                tl.debug_barrier()  # another thread may have yet to load what this one overwrites
                target = conv_state + block * conv_state_stride
                store_history(target + values * (KERNEL - 1), value_window)
                if member == 0:
                    store_history(target + keys * (KERNEL - 1), key_window)
            if index >= 0:
                y = tl.sum(s * q[:, None], 0) * KEY_DIM**-0.5
                y = gated_norm(y, gate, tl.load(gain + column), eps)
                tl.store(out + (token * heads + head) * VALUE_DIM + column, y)
            if index >= span.certain:
                record = records + (span.record_slot + index) * records_stride
                tl.store(record + keys, raw_qk, member == 0)
                tl.store(record + values, raw_v)
                tl.store(record + channels + head, tl.load(own_rates))
                tl.store(record + channels + heads + head, tl.load(own_rates + heads))


def advance_short_spans(
    x: Tensor, rates: Tensor, weights: DeltaWeights, memory: DeltaMemory, spans: Tensor, out: Tensor
) -> None:
    """Fills the rows of `out` that belong to `spans`."""
    key_heads, kernel = memory.conv.shape[1], weights.conv.shape[1]
    _delta_step[(len(spans) * key_heads,)](
        *(x, x.stride(0), rates, rates.stride(0)),
        *(weights.conv, weights.decay, weights.dt_bias, weights.gain, weights.eps),
        *(argument for each in memory for argument in (each, each.stride(0))),
        *(spans, out, key_heads, weights.group, weights.key_dim, len(weights.gain)),
        kernel,
        num_warps=STEP_WARPS,
        num_stages=1,
        **overlap(x),
    )
