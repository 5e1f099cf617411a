"""Drawing tokens without a sort: top-k and top-p bisect for the lowest score that they keep."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.cpu.language import (
    F32,
    I32,
    LANES,
    Pointer,
    Value,
    Variable,
    call,
    exp,
    full,
    integer,
    loop,
    maximum,
    minimum,
    total,
    when,
    where,
)
from baton.kernels.cpu.rows import Row, columns_of, entry
from baton.kernels.cpu.threads import address, kernel
from baton.kernels.sampling.noise import BELOW_ONE, MIX_1, MIX_2, SERIES_BELOW
from baton.kernels.state.rows import STOP_IDS_WIDTH, Rows, Samples

_NOISE_SPAN = 26  # the noise lies between -2.9 and 22.2, so a score this far behind cannot win
_INFINITY_BITS, _SIGN_BIT, _WORD = 0x7F800000, 2**31, 2**32 - 1


def sample(logits: Tensor, rows: Rows, samples: Samples) -> Tensor:
    logits, (count, size), columns = logits.contiguous(), logits.shape, columns_of(rows)
    width, tokens = size + -size % LANES, torch.empty(count, dtype=torch.int32)
    planes = torch.empty(count, 2, width, dtype=torch.float32)
    given = [each.int().contiguous() for each in samples[:3]]
    tensors = map(address, (logits, *given, planes, tokens))
    _sample(dtype=logits.dtype)(count, columns.buffer_info()[0], *tensors, size, width)
    return tokens


@kernel
def _sample(
    index: Value,
    columns: Value,
    logits: Value,
    rows: Value,
    offsets: Value,
    choices: Value,
    planes: Value,
    tokens: Value,
    size: Value,
    width: Value,
    *,
    dtype: torch.dtype,
) -> None:
    row, scores = Row(columns, entry(rows, index)), Pointer(planes) + index * width * 2
    position, spare = row("length").load() + entry(offsets, index), scores + width
    source = Pointer(logits, dtype) + index * size
    (scores + (width - LANES)).store(full(-math.inf))
    for at in loop(0, size - (LANES - 1), LANES):
        (scores + at).store((source + at).load(LANES))
    for at in loop(size - size % LANES, size):
        (scores + at).store((source + at).load())
    for at in loop(0, row("num_biases").load()):
        biased = scores + (row("bias_ids") + at).load()
        biased.store(biased.load() + (row("bias_values", torch.float32) + at).load())
    for at in loop(0, where(position < row("min_length").load(), integer(STOP_IDS_WIDTH), 0)):
        stop = (row("stop_ids") + at).load()
        with when((stop >= 0) & (stop < size)):
            (scores + stop).store(full(-math.inf, 1))
    _penalize(row, position, scores, spare, width)

    temperature = row("temperature", torch.float32).load()
    with when(temperature > 0):
        for at in loop(0, width, LANES):
            (scores + at).store((scores + at).load(LANES) / temperature)
        cutoff = _cutoff(row, scores, spare, width)
        noise = _gumbel(row, entry(choices, index), position)
        for at in loop(0, size):
            score = (scores + at).load()
            (scores + at).store(full(-math.inf, 1))
            with when(score >= cutoff):
                (scores + at).store(score + noise(at))
    # The first of the greatest. If there are only NaNs, it is still a token.
    greatest, token = _greatest(scores, width), Variable(integer(0))
    for back in loop(0, size):
        token.set(
            where((scores + (size - 1 - back)).load() >= greatest, size - 1 - back, token.get())
        )
    (Pointer(tokens, torch.int32) + index).store(token.get())


def _penalize(row: Row, position: Value, scores: Pointer, times: Pointer, width: Value) -> None:
    repetition, presence, frequency = (
        row(f"{name}_penalty", torch.float32).load()
        for name in ("repetition", "presence", "frequency")
    )
    with when(repetition.differs(1) | presence.differs(0) | frequency.differs(0)):
        for at in loop(0, width, LANES):
            (times + at).store(full(-1))  # not even in the prompt
        for at in loop(0, position):
            count = times + (row("tokens") + at).load()
            is_output = at >= row("prompt_length").load()
            count.store(maximum(count.load(), 0) + where(is_output, full(1, 1), 0))
        for at in loop(0, width, LANES):
            score, seen = (scores + at).load(LANES), (times + at).load(LANES)
            repeated = where(score > 0, score / repetition, score * repetition)
            penalized = repeated - seen * frequency - where(seen > 0, presence.spread(LANES), 0)
            (scores + at).store(where(seen < 0, score, penalized))


def _greatest(scores: Pointer, width: Value) -> Value:
    lanes = Variable(full(-math.inf))
    for at in loop(0, width, LANES):
        lanes.set(maximum(lanes.get(), (scores + at).load(LANES)))
    return functools.reduce(maximum, [lanes.get()[lane] for lane in range(LANES)])


def _cutoff(row: Row, scores: Pointer, weights: Pointer, width: Value) -> Value:
    """The lowest score that top-k, top-p and min-p all keep."""
    greatest, floor = _greatest(scores, width), Variable(full(-math.inf, 1))

    def mass(least: Value) -> Value:
        sums = Variable(full(0))
        for at in loop(0, width, LANES):
            is_kept = (scores + at).load(LANES) >= least
            sums.set(sums.get() + where(is_kept, (weights + at).load(LANES), 0))
        return total(sums.get())

    def raise_floor(wanted: Value) -> None:
        """To the greatest score from which on the weights add up to `wanted`."""
        low, high = Variable(integer(-_INFINITY_BITS)), Variable(integer(_INFINITY_BITS + 1))
        for _ in loop(0, 32):
            middle = low.get() + (high.get() - low.get()) // 2
            holds = (mass(_float_at(middle)) >= wanted) & (_float_at(middle) <= greatest)
            low.set(where(holds, middle, low.get()))
            high.set(where(holds, high.get(), middle))
        floor.set(maximum(floor.get(), _float_at(low.get())))

    top_k, top_p = row("top_k").load(), row("top_p", torch.float32).load()
    with when(top_k > 0):
        for at in loop(0, width, LANES):
            (weights + at).store(full(1))
        raise_floor(top_k.cast("sitofp", F32))
    with when(top_p < 1):
        for at in loop(0, width, LANES):
            (weights + at).store(exp((scores + at).load(LANES) - greatest))
        raise_floor(mass(floor.get()) * top_p)
    behind = maximum(_log(row("min_p", torch.float32).load()), -_NOISE_SPAN)
    return maximum(floor.get(), greatest + behind)


def _float_at(rank: Value) -> Value:
    """The floats in order, counted from zero."""
    return where(rank < 0, integer(_SIGN_BIT) - rank, rank).cast("trunc", I32).cast("bitcast", F32)


def _gumbel(row: Row, choice: Value, position: Value) -> Callable[[Value], Value]:
    """The noise of `noise.gumbel`, as a function of the token id."""

    def mix(x: Value) -> Value:
        x &= _WORD
        x = (x ^ x >> 16) * MIX_1 & _WORD
        x = (x ^ x >> 15) * MIX_2 & _WORD
        return x ^ x >> 16

    low, high = row("seed_low").load(), row("seed_high").load()
    inner = mix(mix(mix(mix(low) + choice) + position) + high)
    outer = mix(mix(mix(mix(high ^ _WORD) + position) + choice) + low)

    def noise(token: Value) -> Value:
        bits = mix(mix(token ^ inner) + outer) & 0x7FFFFFFF
        u = minimum((bits.cast("sitofp", F32) + 0.5) * 2.0**-31, BELOW_ONE)
        series = u * (u * (u * (u / 4 + 1 / 3) + 1 / 2) + 1)
        return _log(where(u < SERIES_BELOW, series, _log(full(1, 1) - u) * -1)) * -1

    return noise


def _log(scalar: Value) -> Value:
    return call("llvm.log.f32", F32, scalar)
