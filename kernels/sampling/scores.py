"""Log-probabilities from logits, and the likeliest tokens."""

import torch
from torch import Tensor


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32)


def top_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest `count` of each row of float32 scores and their ids, the highest first."""
    return scores.topk(count)


def top_tokens_by_id(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `top_tokens`, and of equal scores the lowest id goes first. 16-bit logits often tie."""
    bits, ids = scores.view(torch.int32), torch.arange(scores.shape[1], device=scores.device)
    in_order = (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)
    top = in_order.long().mul_(2**32).sub_(ids).topk(count).indices
    return scores.gather(1, top), top
