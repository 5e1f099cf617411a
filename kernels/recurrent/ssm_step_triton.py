"""The selective scan token by token: for short spans, and for Mamba's long ones.

A program holds the state of some channels in registers: in Mamba-2, those of one head.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next
from baton.kernels.recurrent.functions_triton import silu, softplus
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.spans_triton import read_span
from baton.kernels.recurrent.ssm import SsmInputs, SsmWeights


class Tuning(NamedTuple):
    values: int  # of the state, that a program holds at most
    channels: int  # likewise
    warps: int


SHORT, LONG = Tuning(4096, 64, 4), Tuning(128, 8, 1)
PREFETCHED = 8  # tokens of a long span whose inputs are loaded together, to wait for memory once


@triton.jit
def time_step(dt: tl.tensor, bias: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(softplus(dt.to(tl.float32) + bias), least), most)


@triton.jit
def own_channels(
    index: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The part of `WIDTH` channels that tile `index` lies in, its channels, and which exist."""
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    own = index % tiles * TILE + tl.arange(0, TILE)
    return index // tiles, index // tiles * WIDTH + own, own < WIDTH


@triton.jit
def _advance(
    h: tl.tensor, rates: tl.tensor, x: tl.tensor, step: tl.tensor, b: tl.tensor
) -> tl.tensor:
    """The state after one token. `rates` and `step` are scalars, or shaped like `h` and `x`."""
    added = (x.to(tl.float32) * step)[:, None] * b.to(tl.float32)[None, :]
    return h * tl.exp(rates * tl.expand_dims(step, -1)) + added


@triton.jit
def _output(
    h: tl.tensor, skip: tl.tensor, x: tl.tensor, c: tl.tensor, gate: tl.tensor
) -> tl.tensor:
    y = tl.sum(h * c.to(tl.float32)[None, :], 1) + skip * x.to(tl.float32)
    return y * silu(gate.to(tl.float32))


@triton.jit(do_not_specialize=["spans"])
def _ssm_step(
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
    records: tl.tensor,
    records_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    PARTS: tl.constexpr,
    DECAYS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Advances a short span. No tile crosses one of the `PARTS`, which are Mamba-2's heads."""
    start_next(OVERLAP)
    span, column = read_span(spans, tl.program_id(1)), tl.arange(0, COLUMNS)
    part, channel, is_row = own_channels(tl.program_id(0), CHANNELS // PARTS, ROWS)
    is_column, b_at = column < SIZE, part // (PARTS // GROUPS) * 2 * SIZE + column
    at, inside = channel[:, None] * SIZE + column[None, :], is_row[:, None] & is_column[None, :]
    if DECAYS == 1:
        head, is_head, rates = part, True, tl.load(decay + part)
    else:
        head, is_head, rates = channel, is_row, tl.load(decay + at, inside, 0.0)
    own_bias, own_skip = tl.load(dt_bias + head, is_head, 0.0), tl.load(skip + head, is_head, 0.0)
    await_previous(OVERLAP)
    if span.count == 0:
        return

    h = tl.load(state + span.block * state_stride + at, inside & span.has_state, 0.0)
    dt_at: tl.constexpr = CHANNELS + GROUPS * 2 * SIZE
    for index in range(-span.replayed, span.count):
        token, is_wanted = span.first + index, index >= 0
        x_row, bc_row, dt_row = x + token * x_stride, bc + token * bc_stride, dt + token * dt_stride
        if index < 0:
            x_row = records + (span.replay_slot + index) * records_stride
            bc_row, dt_row = x_row + CHANNELS, x_row + dt_at
        value, raw_dt = tl.load(x_row + channel, is_row, 0.0), tl.load(dt_row + head, is_head, 0.0)
        b = tl.load(bc_row + b_at, is_column, 0.0)
        c = tl.load(bc_row + b_at + SIZE, is_column & is_wanted, 0.0)
        own_gate = tl.load(gate + token * gate_stride + channel, is_row & is_wanted, 0.0)
        h = _advance(h, rates, value, time_step(raw_dt, own_bias, least, most), b)
        if index + 1 == span.certain:
            tl.store(state + span.block * state_stride + at, h, inside)
        if index + 1 == span.snapshot_at:
            tl.store(state + span.snapshot_block * state_stride + at, h, inside)
        if is_wanted:
            y = _output(h, own_skip, value, c, own_gate)
            tl.store(out + token * CHANNELS + channel, y, is_row)
        if index >= span.certain:  # programs that share an input record the same bits
            record = records + (span.record_slot + index) * records_stride
            tl.store(record + channel, value, is_row)
            tl.store(record + CHANNELS + b_at, b, is_column)
            tl.store(record + dt_at + head, raw_dt, is_head)


@triton.jit(do_not_specialize=["spans"])
def _scan_tokens(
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
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Advances a long span of Mamba, where each value of the state decays at its own rate."""
    span = read_span(spans, tl.program_id(1))
    if span.count == 0:
        return
    channel, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, is_column = channel < CHANNELS, column < SIZE
    at, inside = channel[:, None] * SIZE + column[None, :], is_row[:, None] & is_column[None, :]
    state += span.block * state_stride + at
    h, rates = tl.load(state, inside & span.has_state, 0.0), tl.load(decay + at, inside, 0.0)
    own_bias = tl.load(dt_bias + channel, is_row, 0.0)
    own_skip = tl.load(skip + channel, is_row, 0.0)
    for done in range(0, span.count, TOKENS):
        loaded: tl.tuple = ()
        for index in tl.static_range(TOKENS):
            token, live = span.first + done + index, done + index < span.count
            loaded += (
                (
                    tl.load(x + token * x_stride + channel, is_row & live, 0.0),
                    tl.load(dt + token * dt_stride + channel, is_row & live, 0.0),
                    tl.load(gate + token * gate_stride + channel, is_row & live, 0.0),
                    tl.load(bc + token * bc_stride + column, is_column & live, 0.0),
                    tl.load(bc + token * bc_stride + SIZE + column, is_column & live, 0.0),
                ),
            )
        for index in tl.static_range(TOKENS):
            token, live = span.first + done + index, done + index < span.count
            value, raw_dt, own_gate, b, c = loaded[index]
            step = tl.where(live, time_step(raw_dt, own_bias, least, most), 0.0)
            h = _advance(h, rates, value, step, b)
            y = _output(h, own_skip, value, c, own_gate)
            tl.store(out + token * CHANNELS + channel, y, is_row & live)
    tl.store(state, h, inside)


def operands(inputs: SsmInputs, weights: SsmWeights, state: Tensor) -> tuple[object, ...]:
    """The arguments that every kernel of the scan begins with."""
    strided = [each for tensor in inputs for each in (tensor, tensor.stride(0))]
    by_head = weights.decay, weights.dt_bias, weights.skip
    return *strided, *by_head, *weights.time_step_limit, state, state.stride(0)


def advance_short_spans(
    inputs: SsmInputs,
    weights: SsmWeights,
    state: Tensor,
    records: Tensor,
    batch: RecurrentBatch,
    out: Tensor,
) -> None:
    """Fills the rows of `out` of the batch's short spans."""
    (heads, decays), channels, size = weights.decay.shape, out.shape[1], weights.state_size
    groups, (rows, columns) = inputs.bc.shape[1] // (2 * size), _tile(SHORT, size)
    parts = heads if decays == 1 else 1
    _ssm_step[(parts * -(-channels // parts // rows), len(batch.short))](
        *(*operands(inputs, weights, state), out, batch.short, records, records.stride(0)),
        *(channels, groups, parts, decays, size, rows, columns),
        num_warps=SHORT.warps,
        num_stages=1,
        **overlap(out),
    )


def scan_tokens(
    inputs: SsmInputs, weights: SsmWeights, state: Tensor, batch: RecurrentBatch, out: Tensor
) -> None:
    """Fills the rows of `out` of the batch's long spans, for Mamba."""
    channels, (rows, columns) = out.shape[1], _tile(LONG, weights.state_size)
    _scan_tokens[(-(-channels // rows), len(batch.long))](
        *(*operands(inputs, weights, state), out, batch.long),
        *(channels, weights.state_size, rows, columns, PREFETCHED),
        num_warps=LONG.warps,
        num_stages=1,
    )


def _tile(tuning: Tuning, state_size: int) -> tuple[int, int]:
    """A program's channels, and the state size rounded up to a power of two."""
    columns = 1 << (state_size - 1).bit_length()
    return min(max(tuning.values // columns, 1), tuning.channels), columns
