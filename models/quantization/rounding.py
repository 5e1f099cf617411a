"""Quantises a matrix as it loads, by rounding each weight to the nearest code."""

import torch
from torch import Tensor

from baton.kernels.linear.mxfp4 import GROUP, MAGNITUDES, Mxfp4Matrix
from baton.kernels.linear.quantized import Quantized
from baton.models.quantization.scheme import Scheme

_LARGEST = {"int4": 7, "int8": 127, "float8": 448}


def round_to(scheme: Scheme, weight: Tensor) -> Quantized:
    """Quantises whole rows. Each has scales of its own, so every rank rounds a weight alike.

    Only random weights get a scheme with act-order, and their order is random too.
    """
    if scheme.kind == "mxfp4":
        return _round_to_mxfp4(weight)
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


def _round_to_mxfp4(weight: Tensor) -> Mxfp4Matrix:
    wide = weight.float().reshape(len(weight), -1, GROUP)
    exponents = torch.frexp(wide.abs().amax(dim=-1) / MAGNITUDES[-1]).exponent
    scales = ((exponents + 127).clamp_(min=1) << 23).view(torch.float32)
    table = wide.new_tensor(MAGNITUDES)
    midpoints = (table[1:] + table[:-1]) / 2
    magnitudes = torch.bucketize(wide.abs() / scales[..., None], midpoints, out_int32=True)
    codes = (magnitudes.to(torch.uint8) | wide.signbit().to(torch.uint8) << 3).flatten(1)
    groups = torch.arange(weight.shape[1], device=weight.device) // GROUP
    return Mxfp4Matrix(codes, scales, torch.zeros_like(scales), groups, weight.dtype)
