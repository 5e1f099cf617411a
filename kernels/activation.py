"""The gated activation of the MLP."""

import torch.nn.functional as F
from torch import Tensor


def silu_gate(x: Tensor) -> Tensor:
    """`[tokens, 2 * inner]`, the gate first, to `[tokens, inner]`."""
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up
