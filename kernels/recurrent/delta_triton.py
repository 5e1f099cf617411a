"""The Triton twin of `delta`.

Short spans take one kernel. Long ones take four: the convolution, each chunk's triangular system,
a scan over the chunks, which alone is sequential, and the norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import is_hopper
from baton.kernels.recurrent import plan
from baton.kernels.recurrent.conv_triton import convolve_long_spans
from baton.kernels.recurrent.delta import DeltaMemory, DeltaWeights
from baton.kernels.recurrent.delta_step_triton import (
    advance_short_spans,
    gated_norm,
    read_rates,
    unit_length,
)
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.spans_triton import read_chunk, read_span

CHUNK = tl.constexpr(plan.CHUNK)
_LEVELS = tl.constexpr(plan.CHUNK.bit_length() - 1)
SCAN_COLUMNS, SCAN_WARPS, SCAN_STAGES = 32, 4, 2


@triton.jit
def _invert_unit_lower(lower: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus `lower`, by substitution in diagonal blocks that double.

    A series in powers of `lower` would take as many products, but overflows on repeated tokens.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        joining = tl.where((row ^ column) >> level == 1, -lower, 0.0).to(TYPE)
        known = inverse.to(TYPE)
        inverse = tl.dot(tl.dot(known, joining, None, "ieee").to(TYPE), known, inverse, "ieee")
    return inverse


@triton.jit(do_not_specialize=["chunks"])
def _solve_chunks(
    qkv: tl.tensor,
    rates: tl.tensor,
    rates_stride: tl.tensor,
    decay: tl.tensor,
    dt_bias: tl.tensor,
    chunks: tl.tensor,
    matrices: tl.tensor,
    log_decays: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Scales a chunk's queries and keys in place, and prepares all that needs no state.

    For each value head, the first matrix turns what the state does not explain into the tokens'
    updates, and the second turns the updates into outputs.
    """
    first, left, _, _ = read_chunk(chunks, tl.program_id(0))
    if left == 0:
        return
    kind: tl.constexpr = qkv.dtype.element_ty
    key_head, index = tl.program_id(1), tl.arange(0, CHUNK)
    live, row, column = index < left, index[:, None], index[None, :]
    qkv += ((first + row) * KEY_HEADS + key_head) * WIDTH + tl.arange(0, KEY_DIM)[None, :]
    q = unit_length(tl.load(qkv, live[:, None], 0.0).to(tl.float32)) * KEY_DIM**-0.5
    k = unit_length(tl.load(qkv + KEY_DIM, live[:, None], 0.0).to(tl.float32))
    q, k = q.to(kind), k.to(kind)
    tl.debug_barrier()
    tl.store(qkv, q, live[:, None])
    tl.store(qkv + KEY_DIM, k, live[:, None])
    kk, qk = tl.dot(k, k.T, None, "ieee"), tl.dot(q, k.T, None, "ieee")
    for member in range(GROUP):
        head = key_head * GROUP + member
        own_rates = rates + (first + index) * rates_stride + head
        beta, g = read_rates(own_rates, live, decay + head, dt_bias + head, KEY_HEADS * GROUP)
        log_decay = tl.cumsum(g, 0)
        between = tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0))
        lower = tl.where(row > column, beta[:, None] * kk * between, 0.0)
        inverse = _invert_unit_lower(lower, matrices.dtype.element_ty)
        own = tl.program_id(0).to(tl.int64) * (KEY_HEADS * GROUP) + head
        target = matrices + (own * 2 * CHUNK + row) * CHUNK + column
        tl.store(target, inverse * beta[None, :])
        tl.store(target + CHUNK * CHUNK, tl.where(row >= column, qk * between, 0.0))
        tl.store(log_decays + own * CHUNK + index, log_decay)


@triton.jit
def _scan_chunks(
    qkv: tl.tensor,
    matrices: tl.tensor,
    log_decays: tl.tensor,
    state: tl.tensor,
    state_stride: tl.tensor,
    spans: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carries some columns of one head's state through a long span's chunks."""
    span = read_span(spans, tl.program_id(0))
    first, count = span.first, span.count
    if count == 0:
        return
    width: tl.constexpr = 2 * KEY_DIM + GROUP * VALUE_DIM
    heads: tl.constexpr = KEY_HEADS * GROUP
    kind: tl.constexpr = qkv.dtype.element_ty
    fine: tl.constexpr = matrices.dtype.element_ty
    head, index, key = tl.program_id(2), tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)
    row, column = index[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state += span.block * state_stride
    state += (head * KEY_DIM + key[:, None]) * VALUE_DIM + column
    s = tl.load(state, span.has_state, 0.0)
    qkv += ((first + row) * KEY_HEADS + head // GROUP) * width
    out += ((first + row) * heads + head) * VALUE_DIM + column
    for chunk in range(tl.cdiv(count, CHUNK)):
        live, own = row < count - chunk * CHUNK, (span.first_chunk + chunk) * heads + head
        q = tl.load(qkv + key[None, :], live, 0.0)
        k = tl.load(qkv + KEY_DIM + key[None, :], live, 0.0)
        v = tl.load(qkv + 2 * KEY_DIM + head % GROUP * VALUE_DIM + column, live, 0.0)
        matrix = matrices + (own * 2 * CHUNK + row) * CHUNK + index[None, :]
        log_decay = tl.load(log_decays + own * CHUNK + row)
        at_end = tl.load(log_decays + own * CHUNK + CHUNK - 1)

        before, from_start = s.to(kind), tl.exp(log_decay)
        unexplained = (v - tl.dot(k, before, None, "ieee") * from_start).to(fine)
        updates = tl.dot(tl.load(matrix), unexplained, None, "ieee")
        y = tl.dot(q, before, None, "ieee") * from_start
        y = tl.dot(tl.load(matrix + CHUNK * CHUNK), updates.to(fine), y, "ieee")
        tl.store(out, y, live)
        remaining = (updates * tl.exp(at_end - log_decay)).to(kind)
        s = tl.dot(k.T, remaining, s * tl.exp(at_end), "ieee")
        qkv += CHUNK * KEY_HEADS * width
        out += CHUNK * heads * VALUE_DIM
    tl.store(state, s)


@triton.jit(do_not_specialize=["chunks"])
def _norm_chunks(
    gates: tl.tensor,
    gates_stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    chunks: tl.tensor,
    out: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    first, left, _, _ = read_chunk(chunks, tl.program_id(0))
    index, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, VALUE_DIM)[None, :]
    token, live, own = first + index, index < left, tl.program_id(1) * VALUE_DIM + column
    out += token * (tl.num_programs(1) * VALUE_DIM) + own
    y, gate = tl.load(out, live, 0.0), tl.load(gates + token * gates_stride + own, live, 0.0)
    tl.store(out, gated_norm(y.to(tl.float32), gate, tl.load(gain + column), eps), live)


def gated_delta(
    x: Tensor, rates: Tensor, weights: DeltaWeights, memory: DeltaMemory, batch: RecurrentBatch
) -> Tensor:
    # The rows of padding tokens stay unwritten. No product mixes rows, so they harm nothing.
    out = x.new_empty(len(x), len(weights.decay) * len(weights.gain))
    if len(batch.long):
        _advance_long_spans(x, rates, weights, memory.conv, memory.state, batch, out)
    if len(batch.short):
        advance_short_spans(x, rates, weights, memory, batch.short, out)
    return out


def _advance_long_spans(
    x: Tensor,
    rates: Tensor,
    weights: DeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    batch: RecurrentBatch,
    out: Tensor,
) -> None:
    channels, chunks = len(weights.conv), len(batch.chunks)
    key_heads, heads, value_dim = conv_state.shape[1], len(weights.decay), len(weights.gain)
    shape = key_heads, weights.group, weights.key_dim
    qkv = convolve_long_spans(x, weights.conv, None, [conv_state], batch)
    # Over a run of equal keys the matrices' rounding errors add up. Their entries are at most about
    # 1, so they take float16, which has three more bits than bfloat16. That leaves at most
    # CHUNK * 2**-11, or 3%, in what the state holds for that key, until the key's next use.
    fine = torch.float16 if x.dtype == torch.bfloat16 else x.dtype
    matrices = x.new_empty(chunks, heads, 2, plan.CHUNK, plan.CHUNK, dtype=fine)
    log_decays = x.new_empty(chunks, heads, plan.CHUNK, dtype=torch.float32)
    _solve_chunks[(chunks, key_heads)](
        *(qkv, rates, rates.stride(0), weights.decay, weights.dt_bias, batch.chunks),
        *(matrices, log_decays, *shape, channels // key_heads),
        num_stages=1,
    )
    columns = min(value_dim, SCAN_COLUMNS)
    _scan_chunks[(len(batch.long), value_dim // columns, heads)](
        *(qkv, matrices, log_decays, state, state.stride(0), batch.long, out),
        *(*shape, value_dim, columns),
        num_warps=SCAN_WARPS,
        num_stages=SCAN_STAGES if is_hopper(x.device) and x.element_size() == 2 else 1,
    )
    _norm_chunks[(chunks, heads)](
        x[:, channels:], x.stride(0), weights.gain, weights.eps, batch.chunks, out, value_dim
    )
