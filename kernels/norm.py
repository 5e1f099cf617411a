"""The residual add and the RMSNorm after it."""

import torch.nn.functional as F
from torch import Tensor


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the normalised sum and the sum, both `[tokens, hidden]`."""
    total = x if residual is None else x + residual
    normed = F.rms_norm(total.float(), weight.shape, eps=eps)
    return normed.to(x.dtype) * weight, total
