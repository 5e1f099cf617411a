"""The residual add and the norm after it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.w8a8 import QuantizedInput, quantize_input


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


def add_norm_quantize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    kind: torch.dtype,
) -> tuple[QuantizedInput, Tensor]:
    """`add_norm`, with the normalised sum quantised to `kind` for a W8A8 product."""
    normed, total = add_norm(x, residual, weight, bias, eps)
    return quantize_input(normed, kind), total
