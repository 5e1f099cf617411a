"""Matrices of unsigned codes with a scale and an offset for each slab, as most of GGUF's types are.

They are `Packed` with the kind "affine4", "affine5", "affine6" or "affine8", and unpacking one
takes the same two multiply-adds as with a zero point. A row's block of five or six bits is the
words of its low four bits, and then those of the others.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.linear.quantized import Matrix, Quantized, are_alike


def code_bits(matrix: Quantized) -> int:
    return 4 if matrix.codes.dtype == torch.uint8 else matrix.narrow_bits or 8


def is_affine(matrix: Quantized) -> bool:
    return matrix.offsets is not None or matrix.narrow_bits > 0


def high_words(codes: Tensor, bits: int) -> Tensor:
    """Packs the bits above the low four of `[outputs, blocks, 128]` codes into words.

    As in the low words, a word is one thread's, with the first of each pair in its low half. A
    half has that thread's pairs in order, from its lowest bits on.
    """
    extra, (outputs, blocks, _) = bits - 4, codes.shape
    # Word, byte of a half, field of a byte, thread, half.
    fields = (codes >> 4).view(outputs, blocks, extra, 2, 8 // extra, 4, 2)
    octets = torch.zeros_like(fields[:, :, :, :, 0])
    for place, field in enumerate(fields.unbind(4)):
        octets |= field << place * extra
    return octets.permute(0, 1, 4, 2, 5, 3).reshape(outputs, blocks, -1).view(torch.int32)


def centred_offsets(matrix: Quantized) -> Tensor:
    """Each group's weight at its middle code. From there, a rounded scale errs the least."""
    bits = code_bits(matrix)
    offsets = ((0 if bits == 8 else 2 ** (bits - 1)) - matrix.zeros) * matrix.scales
    return offsets if matrix.offsets is None else offsets + matrix.offsets


def widened(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    """Converts the matrices to the widest of their forms, so that one product serves them all.

    Unless they are integers whose groups nest, they stay as they are.
    """
    quantized = [m for m in matrices if isinstance(m, Quantized)]
    integers = [m for m in quantized if not (m.table or m.codes.is_floating_point())]
    if len(integers) < len(matrices) or all(are_alike(integers[0], m) for m in integers):
        return matrices
    finest, bits = max(integers, key=lambda m: m.scales.shape[1]), max(map(code_bits, integers))
    wide = []
    for matrix in integers:
        # For each of the finest groups, this matrix's group that holds it.
        own = finest.groups.new_zeros(finest.scales.shape[1])
        own[finest.groups] = matrix.groups
        if not torch.equal(own[finest.groups], matrix.groups):
            return matrices
        offsets = torch.zeros_like(matrix.scales) if matrix.offsets is None else matrix.offsets
        wide.append(
            replace(
                matrix,
                codes=matrix.codes if bits == 4 else matrix.codes.view(torch.int8),
                scales=matrix.scales[:, own],
                zeros=matrix.zeros[:, own],
                groups=finest.groups,
                offsets=offsets[:, own],
                narrow_bits=bits if bits in (5, 6) else 0,
            )
        )
    return wide
