"""The Triton twin of `sample.processed_logits`.

It uses the sampler's own sums and comparisons, so that the two agree on which tokens are kept.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sampling.sample_triton import (
    DRAW_TILE,
    NEVER,
    PICK_WARPS,
    SCAN_TILE,
    adjusted,
    scan,
    top_k_bar,
    unrank,
)
from baton.kernels.state.rows import Rows, Samples


@triton.jit(do_not_specialize=["sample_rows", "offsets"])
def _adjust(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    scores: tl.tensor,
    marks: tl.tensor,
    rows: Rows,
    stride: tl.tensor,
    sample_rows: tl.tensor,
    offsets: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * DRAW_TILE + tl.arange(0, DRAW_TILE)
    scores += index * VOCAB
    score = tl.load(logits + index * logits_stride + ids, ids < VOCAB, NEVER).to(tl.float32)
    row = tl.load(sample_rows + index).to(tl.int64) * stride
    position = tl.load(rows.length + row) + tl.load(offsets + index)
    score = adjusted(score, scores, marks + index * VOCAB, ids, ids < VOCAB, rows, row, position)
    tl.debug_barrier()
    tl.store(scores + ids, score, ids < VOCAB)


@triton.jit
def _top_p_bar(
    scores: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The highest score that has `top_p` of the mass above it, found one bit at a time."""
    rank = tl.full([], -(2**31), tl.int64)
    step = tl.full([], 2**31, tl.int64)
    while step > 0:
        bar = unrank(rank + step)
        total, above, _ = scan(scores, scores, bar, (floor, floor), peak, temperature, VOCAB)
        rank += tl.where((above >= top_p * total) & (bar < peak), step, 0)
        step //= 2
    return unrank(rank)


@triton.jit(do_not_specialize=["sample_rows"])
def _filter(
    scores: tl.tensor, rows: Rows, stride: tl.tensor, sample_rows: tl.tensor, VOCAB: tl.constexpr
) -> None:
    scores += tl.program_id(0).to(tl.int64) * VOCAB
    row = tl.load(sample_rows + tl.program_id(0)).to(tl.int64) * stride
    temperature, top_k = tl.load(rows.temperature + row), tl.load(rows.top_k + row)
    if (temperature > 0) | (top_k == 1):
        temperature = tl.where(temperature > 0, temperature, 1.0)
        lane, peak = tl.arange(0, SCAN_TILE), tl.full([], NEVER, tl.float32)
        for base in range(0, VOCAB, SCAN_TILE):
            score = tl.load(scores + base + lane, base + lane < VOCAB, NEVER)
            peak = tl.maximum(peak, tl.max(score))
        floor, dropped = tl.full([], NEVER, tl.float32), tl.full([], NEVER, tl.float32)
        if top_k > 0:
            floor = top_k_bar(scores, top_k, VOCAB)
        top_p = tl.load(rows.top_p + row)
        if top_p < 1:
            dropped = _top_p_bar(scores, floor, peak, temperature, top_p, VOCAB)
        floor = tl.maximum(floor, peak + temperature * tl.log(tl.load(rows.min_p + row)))
        tl.debug_barrier()
        for base in range(0, VOCAB, SCAN_TILE):
            score = tl.load(scores + base + lane, base + lane < VOCAB, NEVER)
            score = tl.where((score < floor) | (score <= dropped), NEVER, score / temperature)
            tl.store(scores + base + lane, score, base + lane < VOCAB)


def processed_logits(logits: Tensor, rows: Rows, samples: Samples) -> Tensor:
    count, vocab = logits.shape
    scores, marks = (logits.new_empty(count, vocab, dtype=torch.float32) for _ in range(2))
    _adjust[(count, triton.cdiv(vocab, DRAW_TILE.value))](
        *(logits, logits.stride(0), scores, marks, rows, rows.stride),
        *(samples.rows, samples.offsets, vocab),
        num_warps=8,
    )
    _filter[(count,)](scores, rows, rows.stride, samples.rows, vocab, num_warps=PICK_WARPS)
    return scores
