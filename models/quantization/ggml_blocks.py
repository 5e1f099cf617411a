"""Unpacks the blocks of ggml's tensor types, of which each holds 32 or 256 weights of a row.

All the common types are integers with a scale, and perhaps an offset, for 16 or 32 weights. So each
becomes a `Quantized` with no loss, once its nested scales are multiplied out.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from baton.kernels.linear.mxfp4 import Mxfp4Matrix
from baton.kernels.linear.quantized import Matrix, Quantized

_AT_ONCE = 2**22  # weights, so that what is made on the way stays small

# Each `[blocks, n]`: the codes, each group's scale, and any offsets.
_Unpacked = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """The numbers in bytes. Of each `run` bytes come all the lowest fields, then all the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts).bitwise_and_(2**bits - 1).flatten(1)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _five_bits(low: Tensor, high: Tensor) -> Tensor:
    return _fields(low, 4, 16) | _fields(high, 1, 1) << 4


def _q2_k(blocks: Tensor) -> _Unpacked:
    scales, minima = _fields(blocks[:, :16], 4, 16).chunk(2, dim=1)
    return _fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * scales, -_half(blocks, 82) * minima


def _q3_k(blocks: Tensor) -> _Unpacked:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return codes, _half(blocks, 108) * (scales.float() - 32)


def _nested_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minima of six bits. The last four of each lie in the gaps."""
    scales, minima, rest = blocks[:, 4:16].chunk(3, dim=1)
    scales = torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), dim=1)
    minima = torch.cat((minima & 63, rest >> 4 | minima >> 6 << 4), dim=1)
    return _half(blocks, 0) * scales, -_half(blocks, 2) * minima


def _q5_k(blocks: Tensor) -> _Unpacked:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return codes, *_nested_scales(blocks)


def _q6_k(blocks: Tensor) -> _Unpacked:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)


def _looked_up(data: Tensor) -> Tensor:
    """Decodes IQ4's codes, which stand for sixteen unevenly spaced bytes."""
    table = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.int8, device=data.device)
    return table.view(torch.uint8)[_fields(data, 4, 16).int()]


def _iq4_xs(blocks: Tensor) -> _Unpacked:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return _looked_up(blocks[:, 8:]), _half(blocks, 0) * (scales.float() - 32)


def _mxfp4(blocks: Tensor) -> _Unpacked:
    return _fields(blocks[:, 1:], 4, 16), (blocks[:, :1].int() << 23).view(torch.float32)


class _Layout(NamedTuple):
    bits: int  # of a code, at least 4
    zero: int
    unpack: Callable[[Tensor], _Unpacked]


_LAYOUTS = {
    "Q4_0": _Layout(4, 8, lambda b: (_fields(b[:, 2:], 4, 16), _half(b, 0))),
    "Q4_1": _Layout(4, 0, lambda b: (_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    "Q5_0": _Layout(5, 16, lambda b: (_five_bits(b[:, 6:], b[:, 2:6]), _half(b, 0))),
    "Q5_1": _Layout(5, 0, lambda b: (_five_bits(b[:, 8:], b[:, 4:8]), _half(b, 0), _half(b, 2))),
    "Q8_0": _Layout(8, 0, lambda b: (b[:, 2:], _half(b, 0))),
    "Q2_K": _Layout(4, 0, _q2_k),
    "Q3_K": _Layout(4, 4, _q3_k),
    "Q4_K": _Layout(4, 0, lambda b: (_fields(b[:, 16:], 4, 32), *_nested_scales(b))),
    "Q5_K": _Layout(5, 0, _q5_k),
    "Q6_K": _Layout(6, 32, _q6_k),
    "IQ4_NL": _Layout(8, 0, lambda b: (_looked_up(b[:, 2:]), _half(b, 0))),
    "IQ4_XS": _Layout(8, 0, _iq4_xs),
    "MXFP4": _Layout(4, 0, _mxfp4),
}


def row_bytes(number: int, inputs: int) -> int:
    """The size of a row in the type that has `number`."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(number)]
    return inputs * size // weights


def unpack_blocks(data: Tensor, number: int, dtype: torch.dtype) -> Matrix:
    """Unpacks a matrix from ggml's blocks, which are `[outputs, bytes of a row]`.

    A type with no layout here is expanded to `dtype`.
    """
    kind = gguf.GGMLQuantizationType(number)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    layout, inputs = _LAYOUTS.get(kind.name), data.shape[1] // size * weights

    def unpack(rows: Tensor) -> tuple[Tensor, ...]:
        if layout:
            return layout.unpack(rows.reshape(-1, size))
        return (torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind)).to(data.device, dtype),)

    whole = [each.new_empty(len(data), each.numel()) for each in unpack(data[:1])]
    for start in range(0, len(data), step := max(_AT_ONCE // inputs, 1)):
        for target, piece in zip(whole, unpack(data[start : start + step]), strict=True):
            target[start : start + step] = piece.reshape(-1, target.shape[1])
    if not layout:
        return whole[0]
    codes, scales, *offsets = whole
    return (Mxfp4Matrix if kind.name == "MXFP4" else Quantized)(
        codes if layout.bits == 4 else codes.view(torch.int8),
        scales,
        torch.full_like(scales, layout.zero),
        torch.arange(inputs, device=data.device) // (inputs // scales.shape[1]),
        dtype,
        offsets=offsets[0] if offsets else None,
        narrow_bits=layout.bits if layout.bits in (5, 6) else 0,
    )


def reordered(matrix: Matrix, columns: Tensor) -> Matrix:
    """The matrix with its columns in another order, and its groups numbered along them again."""
    if isinstance(matrix, Tensor):
        return matrix[:, columns]
    old, groups = matrix.groups[columns].unique_consecutive(return_inverse=True)  # type: ignore[no-untyped-call]
    return replace(
        matrix,
        codes=matrix.codes[:, columns],
        scales=matrix.scales[:, old],
        zeros=matrix.zeros[:, old],
        groups=groups,
        offsets=None if matrix.offsets is None else matrix.offsets[:, old],
    )
