"""Products with a weight matrix, as plainly as PyTorch states them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.elementwise.activation import activate
from baton.kernels.linear import w8a8
from baton.kernels.linear.packed import Weight
from baton.kernels.linear.panels import Table
from baton.kernels.linear.quantized import Matrix, dense


def pack_weight(matrix: Matrix) -> Weight:
    """Puts `[outputs, inputs]` in the form that `linear` reads. A quantised matrix is expanded."""
    return w8a8.as_w8a8(matrix) or dense(matrix)


def look_up(ids: Tensor, table: Table) -> Tensor:
    """The rows `ids` of a matrix from `pack_table`."""
    assert isinstance(table, Tensor)
    return F.embedding(ids, table)


def linear(x: w8a8.Input, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, w8a8.W8A8):
        return w8a8.multiply(x, weight, bias)
    assert isinstance(x, Tensor)
    assert isinstance(weight, Tensor)
    return F.linear(x, weight, bias)


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """A product that is not rounded. `weight` is in float32, or on a GPU in the type of `x`."""
    if weight.dtype == torch.float32:
        return F.linear(x.float(), weight)
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def gated_linear(x: w8a8.Input, weight: Weight) -> Tensor:
    """`silu(gate) * up`, where `weight` is the gate's rows and then the up projection's, packed."""
    return activate(linear(x, weight, None))
