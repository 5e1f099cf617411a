"""The Triton twin of `masks`."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 8192


@triton.jit(do_not_specialize=["masks", "mask_rows"])
def _mask_logits(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    masks: tl.tensor,
    masks_stride: tl.tensor,
    mask_rows: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    mask_row = tl.load(mask_rows + tl.program_id(0)).to(tl.int64)
    if mask_row >= 0:
        ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
        word = tl.load(masks + mask_row * masks_stride + ids // 32, ids < VOCAB, 0)
        at = logits + tl.program_id(0).to(tl.int64) * logits_stride + ids
        kept = tl.where((word >> ids % 32) & 1 == 1, tl.load(at, ids < VOCAB), -float("inf"))
        tl.store(at, kept, ids < VOCAB)


def mask_logits(logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
    count, vocab = logits.shape
    _mask_logits[(count, triton.cdiv(vocab, _TILE))](
        logits, logits.stride(0), masks, masks.stride(0), mask_rows, vocab, _TILE, num_warps=8
    )
