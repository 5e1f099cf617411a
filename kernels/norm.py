"""The residual add and the norm after it."""

import torch.nn.functional as F
from torch import Tensor


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the normalised sum and the sum, both `[tokens, hidden]`.

    With a bias it is a LayerNorm. With none it is an RMSNorm, whose weight may be in float32.
    """
    total = x if residual is None else x + residual
    if bias is not None:
        return F.layer_norm(total, weight.shape, weight, bias, eps), total
    normed = F.rms_norm(total.float(), weight.shape, eps=eps)
    return (normed.to(weight.dtype) * weight).to(x.dtype), total
