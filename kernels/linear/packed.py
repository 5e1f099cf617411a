"""How a quantised matrix lies in GPU memory, so that unpacking it takes the fewest instructions.

Its columns are sorted by group, and each group is padded to whole *slabs*, which have one scale and
zero point a row. So act-order, a rank's slice that cuts through groups, and widths that fill no
tile are all the same case: the input is gathered by `order` first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.linear.affine import centred_offsets, code_bits, high_words, is_affine
from baton.kernels.linear.mxfp4 import Mxfp4, Mxfp4Matrix, pack_mxfp4
from baton.kernels.linear.panels import ExpertPanels, Panels
from baton.kernels.linear.quantized import Matrix, Quantized, dense
from baton.kernels.linear.tables import TABLES
from baton.kernels.linear.w8a8 import W8A8, as_w8a8, experts_as_w8a8, for_hopper

BLOCK = 128  # columns that lie together
MOST_SPLIT_TILES = 512
# From these on, a type counts in ones: a small integer can be ORed into the mantissa.
_COUNTS_FROM = {torch.float16: 1024, torch.bfloat16: 128}
# What the bits of a float8 lose when they are moved, unchanged, into a wider exponent.
_FLOAT8_SHORTFALL = {torch.float16: 2.0**8, torch.bfloat16: 2.0**120}
_KINDS = {torch.uint8: "int4", torch.int8: "int8", torch.float8_e4m3fn: "float8"}
_SLABS = (128, 64, 32, 16)
_GATHER_COST = 1.1  # a guess, which only has to break near ties


@dataclass(frozen=True)
class Packed:
    """Matrices of one shape: a single one, or a layer's experts."""

    words: Tensor  # [matrices, blocks, outputs, words of a block] int32
    # [matrices, slabs, outputs] int32: 16 bits of scale, then of minus the zero, or of the offset.
    # With a table, two slabs count as one here, and the second half is the second's scale.
    scales: Tensor
    order: Tensor | None  # [matrices, width] int32: each column's input, unless that is its own
    arrivals: Tensor  # how many programs have done their share of each tile; 0 between products
    kind: str
    shape: tuple[int, int, int]  # matrices, outputs, inputs

    @property
    def width(self) -> int:
        return self.words.shape[1] * BLOCK

    @property
    def slab(self) -> int:
        return self.width // self.scales.shape[1]

    def with_zero_column(self, x: Tensor) -> Tensor:
        """`x`, with a column of zeros added for `order` to gather if the matrix has offsets.

        With offsets no code means 0, so the input of a padding column must be 0.
        """
        return F.pad(x, (0, 1)) if self.kind.startswith("affine") else x


Weight = Tensor | Packed | W8A8 | Panels
ExpertsWeight = Weight | Mxfp4 | ExpertPanels


def pack_weight(matrix: Matrix) -> Weight:
    if w8a8 := for_hopper(as_w8a8(matrix)):
        return w8a8
    return _pack([matrix]) if _can_pack(matrix) else dense(matrix).contiguous()


def pack_experts(matrices: Sequence[Matrix]) -> ExpertsWeight:
    """Packs one matrix of each expert. All have one shape and, if quantised, one type of codes."""
    mxfp4 = [matrix for matrix in matrices if isinstance(matrix, Mxfp4Matrix)]
    if len(mxfp4) == len(matrices) and _can_pack(mxfp4[0]) and mxfp4[0].has_whole_groups:
        return pack_mxfp4(mxfp4)
    if w8a8 := for_hopper(experts_as_w8a8(matrices)):
        return w8a8
    if quantized := list(filter(_can_pack, matrices)):
        return _pack(quantized)
    return torch.stack([dense(matrix) for matrix in matrices])


def _can_pack(matrix: Matrix) -> TypeGuard[Quantized]:
    return isinstance(matrix, Quantized) and matrix.dtype in _COUNTS_FROM


def _kind(matrix: Quantized) -> str:
    if is_affine(matrix):
        return f"affine{code_bits(matrix)}"
    return matrix.table or _KINDS[matrix.codes.dtype]


def _pack(matrices: Sequence[Quantized]) -> Packed:
    codes = matrices[0].codes
    (outputs, inputs), kind = codes.shape, _kind(matrices[0])
    groups = torch.stack([matrix.groups for matrix in matrices]).cpu()
    slab, order, is_padding = _arrange(groups, code_bits(matrices[0]), 2 if kind in TABLES else 1)
    is_in_place = _is_in_place(order, inputs)
    order, is_padding = order.to(codes.device), is_padding.to(codes.device)
    words, scales = zip(
        *(_pack_one(*each, slab) for each in zip(matrices, order, is_padding, strict=True)),
        strict=True,
    )
    arrivals = order.new_zeros(MOST_SPLIT_TILES, dtype=torch.int32)
    if is_affine(matrices[0]):
        order = order.masked_fill(is_padding, inputs)
    kept = None if is_in_place else order.int()
    shape = (len(matrices), outputs, inputs)
    return Packed(torch.stack(words), torch.stack(scales), kept, arrivals, kind, shape)


def _arrange(groups: Tensor, bits: int, slabs_a_word: int) -> tuple[int, Tensor, Tensor]:
    """The slab that takes the least memory, each column's input, and which columns are padding."""
    counts = groups.new_zeros(len(groups), int(groups.max()) + 1)
    counts.scatter_add_(1, groups, torch.ones_like(groups))
    inputs, by_group = groups.shape[1], groups.argsort(stable=True)

    def arranged(slab: int) -> tuple[int, Tensor, Tensor]:
        padding = -counts % slab
        width = -(-int((counts + padding).sum(1).max()) // BLOCK) * BLOCK
        before = (padding.cumsum(1) - padding).gather(1, groups.gather(1, by_group))
        is_padding = torch.ones(len(groups), width, dtype=torch.bool)
        is_padding.scatter_(1, torch.arange(inputs) + before, False)
        # Padding repeats the input before it, which keeps it in that input's group.
        return slab, by_group.gather(1, (~is_padding).cumsum(1) - 1), is_padding

    def cost(choice: tuple[int, Tensor, Tensor]) -> float:
        slab, order, _ = choice
        size = order.shape[1] * (bits + 32 / slabs_a_word / slab)
        return size if _is_in_place(order, inputs) else size * _GATHER_COST

    return min((arranged(slab) for slab in _SLABS if slab * slabs_a_word <= BLOCK), key=cost)


def _is_in_place(order: Tensor, inputs: int) -> bool:
    return order.shape[1] == inputs and bool((order == torch.arange(inputs)).all())


def _pack_one(
    matrix: Quantized, order: Tensor, is_padding: Tensor, slab: int
) -> tuple[Tensor, Tensor]:
    kind, outputs, groups = _kind(matrix), len(matrix.codes), matrix.groups[order]
    nothing = matrix.zeros.to(torch.int8).view(torch.uint8)[:, groups]
    if matrix.table:
        nothing.fill_(TABLES[kind].index(0))
    codes = torch.where(is_padding, nothing, matrix.codes.view(torch.uint8)[:, order])
    blocks, bits = codes.view(outputs, -1, BLOCK), code_bits(matrix)
    # A tensor core takes two neighbouring columns from each of four threads, then the next eight.
    # So a word holds one thread's pairs, the first of each in its low half and the second above.
    codes = codes.view(outputs, -1, 4 if bits < 8 else 2, 4, 2).permute(0, 1, 3, 4, 2)
    if matrix.table and kind != "fp4":  # a look-up turns neighbouring codes into a pair
        codes = codes.transpose(3, 4)
    if bits < 8:
        codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4
    words = codes.reshape(outputs, len(order) // BLOCK, -1).view(torch.int32)
    if 4 < bits < 8:
        words = torch.cat((words, high_words(blocks, bits)), dim=2)

    scales, zeros = matrix.scales[:, groups[::slab]], matrix.zeros[:, groups[::slab]]
    if matrix.table:
        scales, zeros = scales[:, ::2], -scales[:, 1::2]
    elif is_affine(matrix):
        zeros = -centred_offsets(matrix)[:, groups[::slab]]
    elif kind == "int4":
        zeros += _COUNTS_FROM[matrix.dtype]
    elif kind == "float8":
        scales *= _FLOAT8_SHORTFALL[matrix.dtype]
    pairs = torch.stack((scales.T, -zeros.T), dim=-1).to(matrix.dtype).contiguous()
    return words.transpose(0, 1).contiguous(), pairs.view(torch.int32)[..., 0]
