"""The Triton twin of `linear`."""

import torch.nn.functional as F
from torch import Tensor

from baton.kernels.activation_triton import silu_gate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    return silu_gate(linear(x, weight, None))
