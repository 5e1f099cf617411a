"""Products with a weight matrix on a CPU, in the form that is fastest there."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.elementwise.activation import activate
from baton.kernels.linear import w8a8
from baton.kernels.linear.packed import Weight
from baton.kernels.linear.quantized import Matrix, dense

# oneDNN's blocked layout makes up to five rows cost what one does, and doubles the speed of large
# products on AMD processors. It has been measured only on x86-64.
_CAN_PACK = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
_TYPICAL_ROWS = 16
# With few rows, BLAS reads the weights once for `W @ x.T` but once a row for `x @ W.T`.
_FEW_ROWS = 6


def pack_weight(matrix: Matrix) -> Weight:
    """Puts `[outputs, inputs]` in the form that `linear` reads.

    A quantised matrix is expanded here, once, because PyTorch would take many times as long to
    expand it in every product as to multiply.
    """
    if quantized := w8a8.as_w8a8(matrix):  # only to check the GPU kernels, and their accuracy
        return quantized
    weight = dense(matrix)
    if _CAN_PACK and weight.dtype == torch.float32 and weight.device.type == "cpu":
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return weight


def linear(x: w8a8.Input, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, w8a8.W8A8):
        return w8a8.multiply(x, weight, bias)
    assert isinstance(x, Tensor)
    assert isinstance(weight, Tensor)
    if weight.is_mkldnn:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return out
    if len(x) <= _FEW_ROWS and bias is None:
        return (weight @ x.T).T.contiguous()
    return F.linear(x, weight, bias)


def gated_linear(x: w8a8.Input, weight: Weight) -> Tensor:
    """`silu(gate) * up`, where `weight` is the gate's rows and then the up projection's, packed."""
    return activate(linear(x, weight, None))
