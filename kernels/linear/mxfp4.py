"""MXFP4: 4-bit floats (E2M1), of which 32 along the inputs share a power of two as their scale.

A code is a sign and three bits of magnitude. Those three, as the lowest two bits of a bfloat16's
exponent and the highest of its mantissa, give the code's value times 2**-126. So on a GPU, shifts
and masks and one multiplication turn a word into eight 16-bit weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.quantized import Quantized

GROUP = 32  # inputs that share a scale
BLOCK = 4 * GROUP  # columns that lie together, and whose scales share a word
# Where the four codes in each half of a word have their sign, and the lowest bit of their
# magnitude. The first is in place, and the second gets there with a single shift.
_PLACES = ((15, 6), (9, 0), (14, 3), (13, 10))
_LARGEST_EXPONENT = 254  # of a finite bfloat16


@dataclass(frozen=True)
class Mxfp4Matrix(Quantized):
    """A matrix of 4-bit floats whose scales are powers of two, each for `GROUP` inputs."""

    table: str = "fp4"

    @property
    def has_whole_groups(self) -> bool:
        """True unless this is a slice that cuts through a group, which `pack_mxfp4` cannot take."""
        return bool((self.groups.bincount() % GROUP == 0).all())


@dataclass(frozen=True)
class Mxfp4:
    """One matrix of each of a layer's experts, as it lies in GPU memory."""

    words: Tensor  # [experts, blocks, outputs, BLOCK / 8] int32
    # [experts, blocks, outputs] int32: a byte for each group, the exponent of a bfloat16. Each
    # row's are raised as far as they go, which undoes the 2**-126, and `gains` undoes the rest.
    scales: Tensor
    gains: Tensor  # [experts, outputs] float32
    shape: tuple[int, int, int]  # experts, outputs, inputs


def pack_mxfp4(matrices: Sequence[Mxfp4Matrix]) -> Mxfp4:
    words, scales, gains = map(torch.stack, zip(*map(_pack_one, matrices), strict=True))
    outputs, inputs = matrices[0].codes.shape
    return Mxfp4(words, scales, gains, (len(matrices), outputs, inputs))


def _pack_one(matrix: Mxfp4Matrix) -> tuple[Tensor, Tensor, Tensor]:
    outputs, inputs = matrix.codes.shape
    # A tensor core takes two neighbouring columns from each of four threads, then the next eight.
    # So a word holds one thread's four pairs of a group, and a thread's words are neighbours.
    codes = F.pad(matrix.codes, (0, -inputs % BLOCK)).view(outputs, -1, 4, 4, 4, 2)
    pairs = codes.permute(3, 1, 0, 4, 2, 5).short()  # pair, block, output, thread, group, half
    halves = torch.zeros_like(pairs[0], memory_format=torch.contiguous_format)
    for pair, (sign, magnitude) in zip(pairs, _PLACES, strict=True):
        halves |= pair >> 3 << sign | (pair & 7) << magnitude

    scales = matrix.scales[:, matrix.groups[::GROUP]]
    exponents = scales.view(torch.int32) >> 23
    raised = (exponents - exponents.amax(dim=1, keepdim=True) + _LARGEST_EXPONENT).to(torch.uint8)
    raised = F.pad(raised, (0, -raised.shape[1] % 4)).contiguous()
    return halves.view(torch.int32).flatten(2), raised.view(torch.int32).T, scales.amax(dim=1) / 2
