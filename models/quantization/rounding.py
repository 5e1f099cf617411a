"""Quantises a matrix as it loads, by rounding each weight to the nearest code."""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.mxfp4 import Mxfp4Matrix
from baton.kernels.linear.quantized import Quantized
from baton.kernels.linear.tables import TABLES
from baton.models.quantization.scheme import Scheme

_LARGEST = {"int4": 7, "int8": 127, "float8": 448}
_TINY = 1e-30  # in place of a scale of 0
_AT_ONCE = 2**22  # weights, so that what is made on the way stays small


def round_to(scheme: Scheme, weight: Tensor) -> Quantized:
    """Quantises whole rows. Each has scales of its own, so every rank rounds a weight alike.

    Only random weights get a scheme with blocks of rows, or with act-order, which is random too.
    """
    if scheme.kind not in _LARGEST:
        return _round_to_table(scheme, weight)
    (outputs, inputs), largest = weight.shape, _LARGEST[scheme.kind]
    size = scheme.columns or inputs
    wide = F.pad(weight, (0, -inputs % size)).float().view(outputs, -1, size)
    # Rounded first, since the kernels keep them in the weight's type.
    scales = (wide.abs().amax(dim=-1) / largest).to(weight.dtype).float()
    if scheme.rows > 1:
        blocks = F.max_pool1d(scales.T, scheme.rows, ceil_mode=True).T
        scales = blocks.repeat_interleave(scheme.rows, dim=0)[:outputs]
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


def _round_to_table(scheme: Scheme, weight: Tensor) -> Quantized:
    """Rounds to a table of 4-bit codes. NF4 matches bitsandbytes' without nested scales."""
    (outputs, inputs), size = weight.shape, scheme.columns
    table = "fp4" if scheme.is_fp4 else scheme.kind
    values, order = weight.new_tensor(TABLES[table], dtype=torch.float32).sort(stable=True)
    blocks = (F.pad(weight, (0, -inputs % size)) if inputs % size else weight).reshape(
        outputs, -1, size
    )
    scales, units = torch.maximum(blocks.amax(-1), -blocks.amin(-1)).float() / values[-1], None
    if scheme.kind == "mxfp4":
        scales = ((torch.frexp(scales).exponent + 127).clamp_(min=1) << 23).view(torch.float32)
    elif scheme.kind == "nvfp4":
        units = (scales.amax(dim=1, keepdim=True) / _LARGEST["float8"]).clamp_(min=_TINY)
        scales = (scales / units).to(torch.float8_e4m3fn).float() * units

    codes, midpoints = torch.empty_like(blocks, dtype=torch.uint8), (values[1:] + values[:-1]) / 2
    for first in range(0, outputs, step := max(_AT_ONCE // inputs, 1)):
        rows = slice(first, first + step)
        scaled = blocks[rows] * (1 / scales[rows, :, None].clamp(min=_TINY))
        codes[rows] = order.byte()[torch.bucketize(scaled.contiguous(), midpoints)]
    groups, zeros = torch.arange(inputs, device=weight.device) // size, torch.zeros_like(scales)
    return (Mxfp4Matrix if scheme.kind == "mxfp4" else Quantized)(
        codes.flatten(1)[:, :inputs], scales, zeros, groups, weight.dtype, table=table, units=units
    )
