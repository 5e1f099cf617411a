"""Quantises a matrix as it loads, by rounding each weight to the nearest code."""

import torch
from torch import Tensor

from baton.kernels.linear.quantized import Quantized
from baton.models.quantization.scheme import Scheme

_LARGEST = {"int4": 7, "int8": 127, "float8": 448}


def round_to(scheme: Scheme, weight: Tensor) -> Quantized:
    """Quantises whole rows. Each has scales of its own, so every rank rounds a weight alike.

    Only random weights get a scheme with act-order, and their order is random too.
    """
    (outputs, inputs), largest = weight.shape, _LARGEST[scheme.kind]
    size = scheme.columns or inputs
    wide = torch.nn.functional.pad(weight, (0, -inputs % size)).float().view(outputs, -1, size)
    # Rounded first, since the kernels keep them in the weight's type.
    scales = (wide.abs().amax(dim=-1) / largest).to(weight.dtype).float()
    scales = scales.masked_fill(scales == 0, 1)
    codes = (wide / scales[..., None]).clamp_(-largest, largest).flatten(1)[:, :inputs]
    groups, zeros = torch.arange(inputs) // size, torch.zeros_like(scales)
    if scheme.act_order:
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        codes, groups = codes[:, order], groups[order]
    if scheme.kind == "float8":
        codes = codes.to(torch.float8_e4m3fn)
    elif scheme.kind == "int8":
        codes = codes.round_().to(torch.int8)
    else:
        codes, zeros = codes.round_().add_(8).to(torch.uint8), zeros + 8
    return Quantized(codes, scales, zeros, groups.to(weight.device), weight.dtype, scheme.w8a8)
