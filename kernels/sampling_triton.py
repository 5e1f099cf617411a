"""The Triton twin of `sampling`. It searches for the cut-off instead of sorting.

Every kernel skips the rows that do not ask for it, so one CUDA graph serves any mix of requests.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.noise_triton import gumbel
from baton.kernels.rows import STOP_IDS_WIDTH, Rows, Samples

SPARSE_TILE, SEARCH_TILE, DRAW_TILE = tl.constexpr(1024), tl.constexpr(8192), tl.constexpr(4096)
STOPS = tl.constexpr(STOP_IDS_WIDTH)


@triton.jit
def _adjust(
    scores: tl.tensor,
    marks: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    samples: Samples,
    VOCAB: tl.constexpr,
) -> None:
    """Bias, early stops and penalties. `marks` is scratch, shaped like `scores`."""
    index = tl.program_id(0).to(tl.int64)
    scores += index * VOCAB
    marks += index * VOCAB
    row = tl.load(samples.rows + index).to(tl.int64) * stride
    position = tl.load(rows.length + row) + tl.load(samples.offsets + index)
    lane = tl.arange(0, SPARSE_TILE)

    biases = tl.load(rows.num_biases + row)
    for base in range(0, biases, SPARSE_TILE):
        inside = base + lane < biases
        biased = scores + tl.load(rows.bias_ids + row + base + lane, inside, 0)
        bias = tl.load(rows.bias_values + row + base + lane, inside)
        tl.store(biased, tl.load(biased, inside) + bias, inside)
    tl.debug_barrier()
    stops = tl.load(rows.stop_ids + row + tl.arange(0, STOPS))
    tl.store(
        scores + stops, -float("inf"), (stops >= 0) & (position < tl.load(rows.min_length + row))
    )

    repetition = tl.load(rows.repetition_penalty + row)
    presence = tl.load(rows.presence_penalty + row)
    frequency = tl.load(rows.frequency_penalty + row)
    if (repetition == 1) & (presence == 0) & (frequency == 0):
        return
    # A token's mark has bit 0 set if it was seen, and counts its outputs in the bits above.
    tokens, prompt_length = rows.tokens + row + lane, tl.load(rows.prompt_length + row)
    for base in range(0, position, SPARSE_TILE):
        inside = base + lane < position
        tl.store(marks + tl.load(tokens + base, inside, 0), 1, inside)
    tl.debug_barrier()
    for base in range(prompt_length, position, SPARSE_TILE):
        inside = base + lane < position
        tl.atomic_add(marks + tl.load(tokens + base, inside, 0), 2, inside, sem="relaxed")
    tl.debug_barrier()
    for base in range(0, position, SPARSE_TILE):
        inside = base + lane < position
        token = tl.load(tokens + base, inside, 0)
        # Of the lanes that hold one token, only the first to take its mark applies the penalty.
        mark = tl.atomic_xchg(marks + token, 0, inside, sem="relaxed")
        mine, times = inside & (mark != 0), mark >> 1
        score = tl.load(scores + token, mine)
        score = tl.where(score > 0, score / repetition, score * repetition)
        tl.store(scores + token, score - times * frequency - (times > 0) * presence, mine)


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an int32 that sorts as the float does, and back again."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    return _ordered(rank.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _weigh(
    scores: tl.tensor,
    bars: tuple[tl.tensor, tl.tensor, tl.tensor],
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The probability mass at or above each bar or, with no temperature, the count."""
    low = tl.zeros([SEARCH_TILE], tl.float32)
    middle, high = low, low
    for base in range(0, VOCAB, SEARCH_TILE):
        ids = base + tl.arange(0, SEARCH_TILE)
        score = tl.load(scores + ids, ids < VOCAB, -float("inf"))
        if temperature is None:
            weight = (ids < VOCAB).to(tl.float32)
        else:
            weight = tl.exp((score - peak) * (1 / temperature))
        low += tl.where(score >= bars[0], weight, 0.0)
        middle += tl.where(score >= bars[1], weight, 0.0)
        high += tl.where(score >= bars[2], weight, 0.0)
    return tl.sum(low), tl.sum(middle), tl.sum(high)


@triton.jit
def _search(
    scores: tl.tensor,
    needed: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The highest bar with `needed` weight at or above it, found two bits at a time."""
    rank = tl.full([], -(2**31), tl.int64)
    step = tl.full([], 2**30, tl.int64)
    for _ in range(16):
        # Ranks beyond the infinities are NaNs. Only the upper ones are met, and nothing passes them.
        bars = _unrank(rank + step), _unrank(rank + 2 * step), _unrank(rank + 3 * step)
        low, middle, high = _weigh(scores, bars, peak, temperature, VOCAB)
        passed = (low >= needed).to(tl.int64) + (middle >= needed) + (high >= needed)
        rank += passed * step
        step //= 4
    return _unrank(rank)


@triton.jit
def _cutoff(
    scores: tl.tensor,
    cutoffs: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    samples: Samples,
    VOCAB: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    scores += index * VOCAB
    row = tl.load(samples.rows + index).to(tl.int64) * stride
    temperature, top_k = tl.load(rows.temperature + row), tl.load(rows.top_k + row)
    top_p, min_p = tl.load(rows.top_p + row), tl.load(rows.min_p + row)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        peaks = tl.full([SEARCH_TILE], -float("inf"), tl.float32)
        for base in range(0, VOCAB, SEARCH_TILE):
            ids = base + tl.arange(0, SEARCH_TILE)
            peaks = tl.maximum(peaks, tl.load(scores + ids, ids < VOCAB, -float("inf")))
        peak = tl.max(peaks)
        if top_k > 0:
            found = _search(scores, top_k.to(tl.float32), peak, None, VOCAB)
            cutoff = tl.where(found > cutoff, found, cutoff)
        if top_p < 1:
            mass, _, _ = _weigh(scores, (cutoff, cutoff, cutoff), peak, temperature, VOCAB)
            found = _search(scores, top_p * mass, peak, temperature, VOCAB)
            cutoff = tl.where(found > cutoff, found, cutoff)
        if min_p > 0:
            cutoff = tl.maximum(cutoff, peak + temperature * tl.log(min_p))
    tl.store(cutoffs + index, cutoff)


@triton.jit
def _draw(
    scores: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    samples: Samples,
    VOCAB: tl.constexpr,
) -> None:
    """The winner of one tile of one row."""
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(samples.rows + index).to(tl.int64) * stride
    ids = tile * DRAW_TILE + tl.arange(0, DRAW_TILE)
    score = tl.load(scores + index * VOCAB + ids, ids < VOCAB, -float("inf"))
    score = tl.where(score >= tl.load(cutoffs + index), score, -float("inf"))  # and NaN loses
    temperature = tl.load(rows.temperature + row)
    if temperature > 0:
        position = tl.load(rows.length + row) + tl.load(samples.offsets + index)
        seed_low, seed_high = tl.load(rows.seed_low + row), tl.load(rows.seed_high + row)
        noise = gumbel(seed_low, seed_high, tl.load(samples.choices + index), position, ids)
        score = score / temperature + noise
    best, at = tl.max(score, 0, return_indices=True)
    tl.store(best_scores + index * tl.num_programs(1) + tile, best)
    tl.store(best_ids + index * tl.num_programs(1) + tile, tile * DRAW_TILE + at)


@triton.jit
def _pick(
    best_scores: tl.tensor,
    best_ids: tl.tensor,
    tokens: tl.tensor,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    index, tile = tl.program_id(0), tl.arange(0, WIDTH)
    best = tl.argmax(tl.load(best_scores + index * TILES + tile, tile < TILES, -float("inf")), 0)
    tl.store(tokens + index, tl.load(best_ids + index * TILES + best))


def sample(logits: Tensor, rows: Rows, samples: Samples) -> Tensor:
    count, vocab = logits.shape
    tiles = triton.cdiv(vocab, DRAW_TILE.value)
    scores = logits.to(torch.float32, copy=True)
    marks = torch.empty_like(scores, dtype=torch.int32)
    cutoffs, best_scores = scores.new_empty(count), scores.new_empty(count, tiles)
    tokens, best_ids = marks.new_empty(count), marks.new_empty(count, tiles)
    context = (rows, rows.stride, samples, vocab)
    _adjust[(count,)](scores, marks, *context)
    _cutoff[(count,)](scores, cutoffs, *context, num_warps=16)
    _draw[(count, tiles)](scores, cutoffs, best_scores, best_ids, *context, num_warps=8)
    _pick[(count,)](best_scores, best_ids, tokens, tiles, triton.next_power_of_2(tiles))
    return tokens
