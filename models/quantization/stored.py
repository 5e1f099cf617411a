"""`StoredLinear`: one linear layer's tensors in a checkpoint, with helpers to unpack them."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from baton.kernels.linear.mxfp4 import GROUP, Mxfp4Matrix
from baton.kernels.linear.quantized import Matrix, Quantized, dense
from baton.models.loading.sources import WeightSource
from baton.models.quantization.ggml_blocks import reordered, row_bytes, unpack_blocks
from baton.models.quantization.scheme import Scheme
from baton.proto.errors import SetupError

_MARKERS = (
    "qweight",
    "weight_packed",
    "weight_blocks",
    "weight_scale",
    "weight_scale_inv",
    "ggml_blocks",
    "weight.absmax",
    "SCB",
)


@dataclass(frozen=True)
class StoredLinear:
    weights: WeightSource
    prefix: str
    outputs: int
    inputs: int

    def has(self, name: str) -> bool:
        return self.weights.has(self.prefix + name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self.weights.shape(self.prefix + name)

    def marker(self) -> str | None:
        """The name of a tensor that only a quantised module has, if this one has any."""
        return next(filter(self.has, _MARKERS), None)

    def read(self, name: str, *shape: int) -> Tensor:
        """A tensor in its stored type. If a shape is given, it must have it."""
        return self.weights.stored(self.prefix + name, shape or None)

    def words(self, name: str, *shape: int) -> Tensor:
        """A tensor of int32 words, each of which packs several numbers."""
        if (tensor := self.read(name, *shape)).dtype != torch.int32:
            raise SetupError(f"{self.prefix}{name} is {tensor.dtype}, not torch.int32")
        return tensor

    def byte_codes(self, name: str) -> Tensor:
        """A matrix of one byte a weight."""
        codes = self.read(name, self.outputs, self.inputs)
        if codes.dtype not in (torch.int8, torch.float8_e4m3fn):
            raise SetupError(f"{self.prefix}{name} is {codes.dtype}, not int8 or float8_e4m3fn")
        return codes

    @staticmethod
    def fields(words: Tensor, bits: int, high_first: bool = False) -> Tensor:
        """The unsigned numbers in words, along the last dimension. The lowest bits come first."""
        octets = words.reshape(-1).view(torch.uint8).view(len(words), -1)
        if bits == 8:
            return octets
        return torch.stack((octets & 15, octets >> 4)[:: -1 if high_first else 1], -1).flatten(1)

    def grid(self, scheme: Scheme) -> tuple[int, int]:
        """How many scales there are under `scheme`, down and across."""
        down = -(-self.outputs // (scheme.rows or self.outputs))
        return down, -(-self.inputs // (scheme.columns or self.inputs))

    def groups_of(self, size: int) -> Tensor:
        """Each input's group, where `size` neighbours form one."""
        return torch.arange(self.inputs, device=self.weights.device) // size

    def groups(self, name: str, scheme: Scheme) -> Tensor:
        """Each input's group. With act-order it is stored under `name`."""
        if not self.has(name):
            return self.groups_of(scheme.columns or self.inputs)
        groups = self.read(name, self.inputs).long()
        if groups.min() < 0 or groups.max() >= self.grid(scheme)[1]:
            raise SetupError(f"{self.prefix}{name} names a group that has no scales")
        return groups

    def matrix(
        self, codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int
    ) -> Quantized:
        """The matrix `(codes - zeros) * scales`, with the shapes that `Quantized` states."""
        zeros = zeros.float()
        if codes.dtype == torch.uint8 and bits == 8:  # the kernels take eight bits with a sign
            codes, zeros = (codes ^ 128).view(torch.int8), zeros - 128
        return Quantized(codes, scales.float(), zeros, groups, self.weights.dtype)

    def table_matrix(self, table: str, codes: Tensor, scales: Tensor) -> Quantized:
        """A matrix from 4-bit codes of one of `TABLES`, and float32 scales for equal groups."""
        if not scales.isfinite().all():
            raise SetupError(f"{self.prefix[:-1]} has a scale that is not a number")
        groups, zeros = self.groups_of(self.inputs // scales.shape[1]), torch.zeros_like(scales)
        return Quantized(codes, scales, zeros, groups, self.weights.dtype, table=table)

    expanded = staticmethod(dense)

    def fp4_matrix(self, name: str, sizes: Collection[int]) -> Quantized:
        """NVFP4 or MXFP4, as the type of `weight_scale` tells, in groups of one of `sizes`.

        The bytes `name` hold two codes each, the first in the low bits.
        """
        pairs, scales = self.read(name, self.outputs, self.inputs // 2), self.read("weight_scale")
        if pairs.dtype != torch.uint8:
            raise SetupError(f"{self.prefix}{name} is {pairs.dtype}, not torch.uint8")
        found = f"{self.prefix}weight_scale is {list(scales.shape)} of {scales.dtype}"
        if not any(scales.shape == (self.outputs, self.inputs / size) for size in sizes):
            raise SetupError(f"{found}, which fits no scheme in config.json")
        if scales.dtype == torch.uint8 and scales.shape[1] * GROUP == self.inputs:
            return self._with_exponents(pairs, scales)
        if scales.dtype != torch.float8_e4m3fn:
            raise SetupError(f"{found}, which is neither NVFP4 nor MXFP4")
        divides = self.has("weight_global_scale")
        unit = self.read("weight_global_scale" if divides else "weight_scale_2").float()
        if unit.numel() != 1 or not unit > 0:
            raise SetupError(f"the global scale of {self.prefix[:-1]} is not one positive number")
        units = (1 / unit if divides else unit).reshape(1, 1).expand(self.outputs, 1)
        matrix = self.table_matrix("fp4", self.fields(pairs, 4), scales.float() * units)
        return replace(matrix, units=units)

    def ggml_matrix(self) -> Matrix:
        """The matrix from rows of ggml's blocks, as `loading.gguf.tensors` presents them."""
        number = int(self.read("ggml_type", 1))
        blocks = self.read("ggml_blocks", self.outputs, row_bytes(number, self.inputs))
        matrix = unpack_blocks(blocks, number, self.weights.dtype)
        if isinstance(matrix, Quantized) and not matrix.scales.isfinite().all():
            raise SetupError(f"{self.prefix[:-1]} has a scale that is not a number")
        if isinstance(matrix, Tensor) and matrix.is_cpu and matrix.dtype == torch.float32:
            matrix.copy_(matrix.half())  # a CPU holds in 16 bits only what is exact in them
        if self.has("ggml_columns"):
            return reordered(matrix, self.read("ggml_columns", self.inputs))
        return matrix

    def mxfp4_matrix(self, blocks: str, exponents: str) -> Mxfp4Matrix:
        """An MXFP4 matrix from bytes of two codes each, low bits first, and a byte a scale."""
        if self.inputs % GROUP:
            raise SetupError(f"{self.prefix[:-1]} has {self.inputs} inputs: no multiple of {GROUP}")
        grid = self.outputs, self.inputs // GROUP
        pairs, biased = self.read(blocks, *grid, GROUP // 2), self.read(exponents, *grid)
        if {pairs.dtype, biased.dtype} != {torch.uint8}:
            raise SetupError(f"the blocks and scales of {self.prefix[:-1]} are not torch.uint8")
        return self._with_exponents(pairs, biased)

    def _with_exponents(self, pairs: Tensor, biased: Tensor) -> Mxfp4Matrix:
        if biased.max() == 255:
            raise SetupError(f"{self.prefix[:-1]} has a scale that is not a number")
        scales = (biased.int() << 23).view(torch.float32)  # 2**-127, the least, becomes 0
        codes, groups = self.fields(pairs, 4), self.groups_of(GROUP)
        return Mxfp4Matrix(codes, scales, torch.zeros_like(scales), groups, self.weights.dtype)
