"""Ruling out the tokens that a grammar does not allow."""

import torch
from torch import Tensor


def mask_logits(logits: Tensor, masks: Tensor, mask_rows: Tensor) -> None:
    """Sets the logits of forbidden tokens to -inf, in place.

    masks: int32 `[masks, ceil(vocabulary / 32)]`; bit `id % 32` of word `id // 32` allows a token
    mask_rows: int32 `[samples]`, the mask for each row of logits, or -1 for none
    """
    if len(chosen := (mask_rows >= 0).nonzero().flatten()):
        bit = torch.arange(32, dtype=torch.int32, device=masks.device)
        allowed = (masks[mask_rows[chosen], :, None] >> bit & 1).flatten(1)[:, : logits.shape[1]]
        logits[chosen] = logits[chosen].masked_fill_(allowed == 0, -torch.inf)
