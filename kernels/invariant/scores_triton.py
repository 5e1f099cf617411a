"""A log-softmax with one program for each row. PyTorch's sums depend on where a row lies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.sampling.sample_triton import NEVER, SCAN_TILE


@triton.jit
def _log_softmax(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr) -> None:
    first, lane = tl.program_id(0).to(tl.int64) * VOCAB, tl.arange(0, SCAN_TILE)
    logits, out = logits + first + lane, out + first + lane
    peaks, totals = tl.full([SCAN_TILE], NEVER, tl.float32), tl.zeros([SCAN_TILE], tl.float32)
    for base in range(0, VOCAB, SCAN_TILE):
        peaks = tl.maximum(peaks, tl.load(logits + base, base + lane < VOCAB, NEVER))
    peak = tl.max(peaks)
    for base in range(0, VOCAB, SCAN_TILE):
        totals += tl.exp(tl.load(logits + base, base + lane < VOCAB, NEVER) - peak)
    log_total = tl.log(tl.sum(totals))
    for base in range(0, VOCAB, SCAN_TILE):
        logit = tl.load(logits + base, base + lane < VOCAB)
        tl.store(out + base, logit - peak - log_total, base + lane < VOCAB)


def log_softmax(logits: Tensor) -> Tensor:
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    _log_softmax[(len(logits),)](logits.contiguous(), out, logits.shape[1], num_warps=16)
    return out
