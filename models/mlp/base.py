"""The `Mlp` interface."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from baton.kernels.linear.w8a8 import Input


class Mlp(ABC):
    """One rank's part of a layer's MLP. The decoder calls `cls(loader, spec, hidden_size)`."""

    # If set, the norm before the MLP may hand it its input already quantised to this type.
    input_type: torch.dtype | None = None

    @abstractmethod
    def __call__(self, x: Input, adapters: Tensor | None) -> Tensor:
        """From `[tokens, hidden]` to the same, summed over ranks. `adapters` is the step's."""
