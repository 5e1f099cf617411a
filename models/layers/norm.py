"""RMSNorm and LayerNorm, fused with the residual add before them."""

import torch
from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.layers.loader import Loader
from baton.models.traits import NormSpec


class Norm:
    def __init__(self, load: Loader, spec: NormSpec, size: int) -> None:
        bias = load.read("bias", (size,)) if spec.kind == "layer" else None
        self._parameters = (read_gain(load, spec, size), bias, spec.eps)
        self._kernels = load.kernels

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns `norm(x + residual)` and `x + residual`."""
        return self._kernels.add_norm(x, residual, *self._parameters)

    def for_product(
        self, x: Tensor, residual: Tensor | None, input_type: torch.dtype | None
    ) -> tuple[Input, Tensor]:
        """Like a call, but quantises the first result if the next product has an `input_type`."""
        if input_type is None:
            return self._kernels.add_norm(x, residual, *self._parameters)
        return self._kernels.add_norm_quantize(x, residual, *self._parameters, input_type)


def read_gain(load: Loader, spec: NormSpec, size: int) -> Tensor:
    """What a norm multiplies by."""
    if spec.kind == "rms_no_weight":
        return torch.ones(size, device=load.weights.device)
    weight = load.read("weight", (size,))
    # In 16 bits, adding one would round away most of a small weight.
    return weight.float() + 1 if spec.kind == "rms_plus_one" else weight
