"""The Triton twin of `conv`: one kernel for short spans, and one for the chunks of long ones."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.overlap_triton import await_previous, overlap, start_next
from baton.kernels.recurrent import plan
from baton.kernels.recurrent.functions_triton import silu
from baton.kernels.recurrent.plan import RecurrentBatch
from baton.kernels.recurrent.spans_triton import read_chunk, read_span

CHUNK = tl.constexpr(plan.CHUNK)
SHORT_TILE, LONG_TILE = 128, 64  # channels of a program


@triton.jit
def _own_channels(
    state: tl.tensor,
    stride: tl.tensor,
    last_state: tl.tensor,
    last_stride: tl.tensor,
    FIRST: tl.constexpr,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's channels, which of them exist, their last inputs in block 0, and its stride.

    The `FIRST` channels are kept in `state`. The others, in `last_state`, start a tile anew.
    """
    first_tiles: tl.constexpr = (FIRST + TILE - 1) // TILE
    tile, start, end = tl.program_id(1), 0, FIRST
    if tile >= first_tiles:
        tile, start, end = tile - first_tiles, FIRST, CHANNELS
        state, stride = last_state, last_stride
    own = tile * TILE + tl.arange(0, TILE)
    return start + own, start + own < end, state + own * (KERNEL - 1), stride


@triton.jit
def load_history(history: tl.tensor, live: tl.tensor, KERNEL: tl.constexpr) -> tl.tuple:
    """The convolution's last inputs, oldest first. `history` points at each channel's first."""
    window: tl.tuple = ()
    for tap in tl.static_range(KERNEL - 1):
        window += (tl.load(history + tap, live, 0.0),)
    return window


@triton.jit
def store_history(history: tl.tensor, window: tl.tuple, inside: tl.tensor = None) -> None:
    for tap in tl.static_range(len(window)):
        tl.store(history + tap, window[tap], inside)


@triton.jit
def convolve_token(window: tl.tuple, x: tl.tensor, weight: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """One token's output, and the window after it."""
    y, window = bias, window + (x.to(tl.float32),)  # noqa: RUF005 (Triton cannot unpack here)
    for tap in tl.static_range(len(window)):
        y += window[tap] * tl.load(weight + tap)
    return silu(y), window[1:]


@triton.jit(do_not_specialize=["spans"])
def _convolve_tokens(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    records_stride: tl.tensor,
    spans: tl.tensor,
    state: tl.tensor,
    stride: tl.tensor,
    last_state: tl.tensor,
    last_stride: tl.tensor,
    FIRST: tl.constexpr,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Convolves a short span's channels, token by token."""
    start_next(OVERLAP)
    span = read_span(spans, tl.program_id(0))
    channel, inside, history, stride = _own_channels(
        state, stride, last_state, last_stride, FIRST, CHANNELS, KERNEL, TILE
    )
    weight += tl.where(inside, channel, 0) * KERNEL
    own_bias = 0.0 if bias is None else tl.load(bias + channel, inside, 0.0)
    await_previous(OVERLAP)
    if span.count == 0:
        return

    window = load_history(history + span.block * stride, inside & span.has_state, KERNEL)
    for index in range(-span.replayed, span.count):
        inputs = x + (span.first + index) * x_stride
        if index < 0:
            inputs = records + (span.replay_slot + index) * records_stride
        value = tl.load(inputs + channel, inside, 0.0)
        y, window = convolve_token(window, value, weight, own_bias)
        tl.store(out + (span.first + index) * CHANNELS + channel, y, inside & (index >= 0))
        if index + 1 == span.certain:
            tl.debug_barrier()  # another thread may have yet to read what this one overwrites
            store_history(history + span.block * stride, window, inside)
        if index + 1 == span.snapshot_at:
            store_history(history + span.snapshot_block * stride, window, inside)
        if index >= span.certain:
            tl.store(records + (span.record_slot + index) * records_stride + channel, value, inside)


@triton.jit(do_not_specialize=["spans", "chunks"])
def _convolve_chunks(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    spans: tl.tensor,
    state: tl.tensor,
    stride: tl.tensor,
    last_state: tl.tensor,
    last_stride: tl.tensor,
    FIRST: tl.constexpr,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Convolves a chunk's channels. Only a span's first chunk reads the state, so it writes it."""
    first, left, before, own_span = read_chunk(chunks, tl.program_id(0))
    if left == 0:
        return
    span, index = read_span(spans, own_span), tl.arange(0, CHUNK)[:, None]
    channel, inside, history, stride = _own_channels(
        state, stride, last_state, last_stride, FIRST, CHANNELS, KERNEL, TILE
    )
    channel, inside, history = channel[None, :], inside[None, :], history[None, :]
    history += span.block * stride
    x += first * x_stride + channel
    weight += channel * KERNEL
    y = tl.zeros([CHUNK, TILE], tl.float32)
    if bias is not None:
        y += tl.load(bias + channel, inside, 0.0)
    for tap in tl.static_range(KERNEL):
        at = index + (tap - (KERNEL - 1))
        inputs = tl.load(x + at * x_stride, inside & (at + before >= 0) & (at < left), 0.0)
        y += inputs.to(tl.float32) * tl.load(weight + tap, inside, 0.0)
    if (before == 0) & span.has_state:
        for token in range(KERNEL - 1):
            older = tl.zeros([1, TILE], tl.float32)
            for kept in range(token, KERNEL - 1):
                factor = tl.load(weight + kept - token, inside, 0.0)
                older += factor * tl.load(history + kept, inside, 0.0)
            y += tl.where(index == token, older, 0.0)
    tl.store(out + (first + index) * CHANNELS + channel, silu(y), inside & (index < left))
    if before == 0:
        tl.debug_barrier()
        x += (left.to(tl.int64) - (KERNEL - 1)) * x_stride
        for kept in tl.static_range(KERNEL - 1):
            tl.store(history + kept, tl.load(x + kept * x_stride, inside, 0.0), inside)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Sequence[Tensor],
    records: Tensor,
    batch: RecurrentBatch,
) -> Tensor:
    out = convolve_long_spans(x, weight, bias, states, batch)
    if len(batch.short):
        tiles, layout = _layout(weight, states, SHORT_TILE)
        _convolve_tokens[(len(batch.short), tiles)](
            *(x, x.stride(0), weight, bias, out, records, records.stride(0), batch.short, *layout),
            num_stages=1,
            **overlap(x),
        )
    return out


def convolve_long_spans(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Sequence[Tensor], batch: RecurrentBatch
) -> Tensor:
    """`causal_conv`, but the rows of short spans, like those of padding, stay unwritten."""
    out = x.new_empty(len(x), len(weight))
    if len(batch.long):
        tiles, layout = _layout(weight, states, LONG_TILE)
        _convolve_chunks[(len(batch.chunks), tiles)](
            *(x, x.stride(0), weight, bias, out, batch.chunks, batch.long, *layout),
            num_stages=1,
        )
    return out


def _layout(weight: Tensor, states: Sequence[Tensor], tile: int) -> tuple[int, tuple[object, ...]]:
    """The number of tiles of channels, and the arguments of `_own_channels`."""
    (channels, kernel), state, last = weight.shape, states[0], states[-1]
    first = state.shape[1] * state.shape[2] // (kernel - 1)
    tiles = -(-first // tile) + -(-(channels - first) // tile)
    return tiles, (state, state.stride(0), last, last.stride(0), first, channels, kernel, tile)
