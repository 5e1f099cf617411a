"""The Triton twin of `ssm`. The long spans of Mamba-2 go chunk by chunk, on tensor cores."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import is_hopper
from baton.kernels.recurrent import plan
from baton.kernels.recurrent.functions_triton import silu
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.spans_triton import read_span
from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights
from baton.kernels.recurrent.ssm_step_triton import (
    advance_short_spans,
    operands,
    own_channels,
    scan_tokens,
    time_step,
)

CHUNK = tl.constexpr(plan.CHUNK)
SCAN_CHANNELS, SCAN_WARPS, SCAN_STAGES = 32, 4, 2


@triton.jit
def _load_rows(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Some columns of a chunk. Only the scalar offset has 64 bits, which spares registers."""
    at = tl.arange(0, CHUNK)[:, None] * stride + column
    return tl.load(x + first * stride + at, inside, 0.0)


@triton.jit(do_not_specialize=["spans"])
def _ssm_chunks(
    x: tl.tensor,
    x_stride: tl.tensor,
    bc: tl.tensor,
    bc_stride: tl.tensor,
    dt: tl.tensor,
    dt_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    decay: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carries the state of some channels of one head, transposed, through a long span's chunks."""
    span = read_span(spans, tl.program_id(1))
    if span.count == 0:
        return
    kind: tl.constexpr = x.dtype.element_ty
    width: tl.constexpr = HEADS * HEAD_DIM
    head, channel, is_channel = own_channels(tl.program_id(0), HEAD_DIM, COLUMNS)
    index, value = tl.arange(0, CHUNK), tl.arange(0, ROWS)
    row, channel, is_channel = index[:, None], channel[None, :], is_channel[None, :]
    state += span.block * state_stride + channel * SIZE + value[:, None]
    inside, is_value = is_channel & (value[:, None] < SIZE), value[None, :] < SIZE
    h = tl.load(state, inside & span.has_state, 0.0)
    rate, own_bias, own_skip = tl.load(decay + head), tl.load(dt_bias + head), tl.load(skip + head)
    bc += head // (HEADS // GROUPS) * 2 * SIZE
    raw_dt = tl.load(dt + (span.first + index) * dt_stride + head, index < span.count, 0.0)
    for done in range(0, span.count, CHUNK):
        first, left = span.first + done, span.count - done
        live = row < left
        step = tl.where(index < left, time_step(raw_dt, own_bias, least, most), 0.0)
        # Triton loads the tiles below a turn ahead, but not values this narrow.
        raw_dt = tl.load(dt + (first + CHUNK + index) * dt_stride + head, index + CHUNK < left, 0.0)
        values = _load_rows(x, x_stride, first, channel, live & is_channel)
        gates = _load_rows(gate, gate_stride, first, channel, live & is_channel)
        b = _load_rows(bc, bc_stride, first, value[None, :], live & is_value)
        c = _load_rows(bc + SIZE, bc_stride, first, value[None, :], live & is_value)

        log_decay = tl.cumsum(step * rate, 0)
        at_end = tl.min(log_decay, 0)
        between = tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)) * step[None, :]
        between = tl.where(row >= index[None, :], between, 0.0)
        y = tl.dot(c, h.to(kind), None, "ieee") * tl.exp(log_decay)[:, None]
        y = tl.dot((tl.dot(c, b.T, None, "ieee") * between).to(kind), values, y, "ieee")
        y = (y + own_skip * values.to(tl.float32)) * silu(gates.to(tl.float32))
        tl.store(out + first * width + (row * width + channel), y, live & is_channel)
        remaining = values * (step * tl.exp(at_end - log_decay))[:, None]
        h = tl.dot(b.T, remaining.to(kind), h * tl.exp(at_end), "ieee")
    tl.store(state, h, inside)


def selective_scan(
    inputs: SsmInputs, weights: SsmWeights, state: Tensor, records: Tensor, batch: RecurrentBatch
) -> Tensor:
    # The rows of padding tokens stay unwritten. No product mixes rows, so they harm nothing.
    out = inputs.x.new_empty(inputs.x.shape)
    if len(batch.long):
        scan = _scan_by_chunk if weights.decay.shape[1] == 1 else scan_tokens
        scan(inputs, weights, state, batch, out)
    if len(batch.short):
        advance_short_spans(inputs, weights, state, records, batch, out)
    return out


def _scan_by_chunk(
    inputs: SsmInputs, weights: SsmWeights, state: Tensor, batch: RecurrentBatch, out: Tensor
) -> None:
    heads, size = len(weights.decay), weights.state_size
    head_dim, groups = out.shape[1] // heads, inputs.bc.shape[1] // (2 * size)
    _ssm_chunks[(heads * -(-head_dim // SCAN_CHANNELS), len(batch.long))](
        *(*operands(inputs, weights, state), out, batch.long, heads, groups, head_dim, size),
        *(max(1 << (size - 1).bit_length(), 16), SCAN_CHANNELS),
        num_warps=SCAN_WARPS,
        num_stages=SCAN_STAGES if is_hopper(out.device) and out.element_size() == 2 else 1,
    )
