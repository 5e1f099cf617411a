"""The activation of the MLP."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def activate(x: Tensor, function: str = "silu", gated: bool = True) -> Tensor:
    """Applies the activation, giving `[tokens, inner]`. If gated, `x` holds the gate, then up."""
    if not gated:
        return FUNCTIONS[function](x)
    gate, up = x.chunk(2, dim=-1)
    return FUNCTIONS[function](gate) * up


def add_gated(total: Tensor, term: Tensor, gates: Tensor) -> Tensor:
    """`total + term * sigmoid(gates)`, with one gate a token. It may overwrite its arguments."""
    return total.addcmul_(term, gates.sigmoid_())
