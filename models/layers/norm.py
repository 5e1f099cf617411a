"""RMSNorm and LayerNorm, fused with the residual add before them."""

import torch
from torch import Tensor

from baton.kernels.linear.w8a8 import Input
from baton.models.layers.loader import Loader
from baton.models.lora.slots import Target
from baton.models.traits import NormSpec


class Norm:
    def __init__(self, load: Loader, spec: NormSpec, size: int) -> None:
        gain, bias, self._lora = read_gain(load, spec, size), None, None
        if spec.kind == "layer_no_bias":
            bias = torch.zeros_like(gain)  # the kernels subtract the mean only if there is a bias
        elif spec.kind == "layer":
            bias = load.read("bias", (size,))
            if load.adapters:  # they may train the bias: to the kernels, a term with zero factors
                target = Target(load.prefix.removesuffix("."), range(size), 1, 1)
                self._lora = load.adapters.add(range(size), [target], bias)
        self._parameters, self._kernels = (gain, bias, spec.eps), load.kernels

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, adapters: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns `norm(x + residual)` and `x + residual`. `adapters` is the step's."""
        normed, total = self._kernels.add_norm(x, residual, *self._parameters)
        if adapters is not None and self._lora is not None:
            normed = self._kernels.add_adapters(normed, normed, self._lora, adapters, False)
        return normed, total

    def for_product(
        self,
        x: Tensor,
        residual: Tensor | None,
        input_type: torch.dtype | None,
        adapters: Tensor | None = None,
    ) -> tuple[Input, Tensor]:
        """Like a call, but quantises the first result if the next product has an `input_type`."""
        if input_type is None or adapters is not None:  # adapters read the input unrounded
            return self(x, residual, adapters)
        return self._kernels.add_norm_quantize(x, residual, *self._parameters, input_type)


def read_gain(load: Loader, spec: NormSpec, size: int) -> Tensor:
    """What a norm multiplies by."""
    if spec.kind == "rms_no_weight":
        return torch.ones(size, device=load.weights.device)
    weight = load.read("weight", (size,))
    # In 16 bits, adding one would round away most of a small weight.
    return weight.float() + 1 if spec.kind == "rms_plus_one" else weight
