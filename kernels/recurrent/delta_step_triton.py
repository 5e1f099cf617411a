"""Gated DeltaNet for short spans, such as decode steps: the whole layer in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next
from baton.kernels.recurrent import delta, plan
from baton.kernels.recurrent.delta import DeltaWeights
from baton.kernels.recurrent.plan import RecurrentBatch

ITEM_WIDTH = tl.constexpr(plan.ITEM_WIDTH)
_L2_EPS = tl.constexpr(delta.L2_EPS)
STEP_WARPS = 8


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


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
    # softplus; the series keeps a small result's precision, which 1 + e would lose.
    e = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(e < 1e-3, e * (1 - e / 2), tl.log(1 + e))
    return tl.where(live, beta, 0.0), tl.where(live, tl.load(decay) * softplus, 0.0)


@triton.jit
def _convolve_token(
    x: tl.tensor,
    weight: tl.tensor,
    history: tl.tensor,
    channel: tl.tensor,
    has_history: tl.tensor,
    KERNEL: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Convolves one token's `channel`s, and shifts its inputs into `history`."""
    tap, channel = tl.arange(0, TAPS)[None, :], channel[:, None]
    history += channel * (KERNEL - 1) + tap
    window = tl.load(history, (tap < KERNEL - 1) & has_history, 0.0)
    window = tl.where(tap == KERNEL - 1, tl.load(x + channel).to(tl.float32), window)
    y = tl.sum(window * tl.load(weight + channel * KERNEL + tap, tap < KERNEL, 0.0), 1)
    tl.debug_barrier()  # another thread may have yet to read what this one overwrites
    tl.store(history - 1, window, (tap > 0) & (tap < KERNEL))
    return silu(y)


@triton.jit(do_not_specialize=["items", "positions", "blocks"])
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
    items: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KERNEL: tl.constexpr,
    TAPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Advances one span in one key head, and in the value heads that share its query and key."""
    width: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    heads: tl.constexpr = KEY_HEADS * GROUP
    start_next(OVERLAP)
    item, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    first, count = tl.load(items + item * ITEM_WIDTH), tl.load(items + item * ITEM_WIDTH + 1)
    block, position = tl.load(blocks + first).to(tl.int64), tl.load(positions + first)
    row, column = tl.arange(0, KEY_DIM), tl.arange(0, VALUE_DIM)
    history = conv_state + block * conv_state_stride
    state += block * state_stride + row[:, None] * VALUE_DIM + column[None, :]
    await_previous(OVERLAP)

    for index in range(tl.where(block > 0, count, 0)):
        token, has_past = (first + index).to(tl.int64), position + index > 0
        own = x + token * x_stride
        channel = key_head * width + tl.arange(0, 2 * KEY_DIM)
        qk = _convolve_token(own, conv, history, channel, has_past, KERNEL, TAPS)
        q, k = unit_length(qk.reshape(2, KEY_DIM)).T.split()
        for member in range(GROUP):
            head = key_head * GROUP + member
            s = tl.load(state + head * (KEY_DIM * VALUE_DIM), has_past, 0.0)
            gate = tl.load(own + KEY_HEADS * width + head * VALUE_DIM + column)
            own_rates = rates + token * rates_stride + head
            beta, g = read_rates(own_rates, True, decay + head, dt_bias + head, heads)
            values = key_head * width + 2 * KEY_DIM + member * VALUE_DIM + column
            v = _convolve_token(own, conv, history, values, has_past, KERNEL, TAPS)
            s *= tl.exp(g)
            s += k[:, None] * (beta * (v - tl.sum(s * k[:, None], 0)))[None, :]
            tl.store(state + head * (KEY_DIM * VALUE_DIM), s)
            y = tl.sum(s * q[:, None], 0) * KEY_DIM**-0.5
            y = gated_norm(y, gate, tl.load(gain + column), eps)
            tl.store(out + (token * heads + head) * VALUE_DIM + column, y)
        tl.debug_barrier()  # the next token reads both states back


def advance_short_spans(
    x: Tensor,
    rates: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    batch: RecurrentBatch,
    out: Tensor,
) -> None:
    """Fills the rows of `out` of the batch's short spans."""
    key_heads, kernel = conv_state.shape[1], weights.conv.shape[1]
    _delta_step[(len(batch.short) * key_heads,)](
        *(x, x.stride(0), rates, rates.stride(0)),
        *(weights.conv, weights.decay, weights.dt_bias, weights.gain, weights.eps),
        *(conv_state, conv_state.stride(0), state, state.stride(0)),
        *(batch.short, batch.positions, batch.blocks, out),
        *(key_heads, weights.group, weights.key_dim, len(weights.gain)),
        *(kernel, triton.next_power_of_2(kernel)),
        num_warps=STEP_WARPS,
        num_stages=1,
        **overlap(x),
    )
